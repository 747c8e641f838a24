"""The tuner against a simulated stage, whose rate under each setting is known."""

import os

import pytest

import orchestra.dataset as ds
from tests.support.dataset_internals import Buffer, WorkerSettings, available_cores, tuner


class Simulation:
    """A row takes *row_seconds*, *cpu* of them on a core. Only *useful* workers help."""

    def __init__(self, clock, monkeypatch, *, row_seconds, cpu=1.0, cores=4, workers=0, **more):
        monkeypatch.setattr(tuner, "available_cores", lambda: cores)
        self.clock, self.row_seconds, self.cpu = clock, row_seconds, cpu
        self.cores = cores
        self.useful = more.get("useful", cores / cpu)
        self.consumer_seconds = more.get("consumer_seconds", 0.0)
        self.settings = WorkerSettings(
            titles=["map 1"],
            threads=False,
            is_pure=True,
            is_auto=not workers,
            least_workers=more.get("least_workers", 0),
            workers=workers,
            row_bytes=more.get("row_bytes", 100),
        )
        self.events = []
        self.tuner = tuner.Tuner([self.settings], more.get("interval"), None, self.events.append)
        self.tuner.begin()

    def run(self, seconds):
        end, settings = self.clock.now + seconds, self.settings
        while self.clock.now < end:
            rows = max(1, int(0.01 / max(self.row_seconds, self.consumer_seconds)))
            work, others = rows * self.row_seconds, rows * self.consumer_seconds
            held = work
            if settings.workers:  # each one costs a little, whether or not it helps
                made_in = work / min(settings.workers, self.useful) * (1 + 0.001 * settings.workers)
                held = max(0.0, made_in - others)
            self.tuner.before_request()
            settings.usage.rows += rows
            crowding = max(1, settings.workers * self.cpu / self.cores)
            settings.usage.work_seconds += work * crowding
            settings.usage.sampled_seconds += work * crowding
            settings.usage.cpu_seconds += work * self.cpu
            settings.usage.held_seconds += held
            self.clock.spend(held)
            self.tuner.after_row()
            self.clock.spend(others)
        return settings.workers

    def worker_changes(self):
        return [event.new for event in self.events if event.setting == "workers"]


@pytest.fixture
def simulate(clock, monkeypatch):
    return lambda **settings: Simulation(clock, monkeypatch, **settings)


@pytest.mark.parametrize(("cores", "workers"), [(1, 0), (1.2, 0), (2, 2), (4, 4), (48, 48)])
def test_a_stage_that_computes_gets_the_cores(simulate, cores, workers):
    assert simulate(row_seconds=1e-3, cores=cores).run(5) == workers


def test_a_stage_that_sleeps_gets_more_workers_than_cores(simulate):
    assert simulate(row_seconds=5e-3, cpu=0.1, cores=2).run(5) == 20


def test_cheap_rows_stay_inline_and_nothing_is_announced(simulate):
    simulation = simulate(row_seconds=2e-6)
    assert (simulation.run(5), simulation.events) == (0, [])


def test_cheap_rows_are_seldom_measured_and_get_workers_once_they_cost_more(simulate):
    simulation, measured = simulate(row_seconds=2e-6), []
    for _ in range(100):
        simulation.run(0.1)
        measured.append(simulation.settings.is_measured)
    assert 0 < sum(measured) < 20
    simulation.row_seconds = 1e-3
    assert simulation.run(2.5) == 4


def test_a_stage_gets_only_the_workers_that_its_consumer_needs(simulate):
    assert simulate(row_seconds=2e-3, consumer_seconds=1e-3, cores=64).run(5) in (3, 4)


def test_workers_that_do_not_help_are_taken_back_and_tried_ever_more_rarely(simulate):
    simulation = simulate(row_seconds=1e-3, useful=1)
    assert simulation.run(60) == 0
    assert simulation.worker_changes() == [4, 0] * 4
    assert "rows a second, against" in simulation.events[-1].reason


def test_a_pause_of_the_consumer_is_not_held_against_new_workers(simulate, clock):
    simulation = simulate(row_seconds=0.01, cpu=0.01)
    for _ in range(20):
        simulation.run(0.2)
        clock.spend(2)
    assert simulation.worker_changes() == [8, 32]


def test_workers_follow_a_change_between_computing_and_waiting(simulate):
    simulation = simulate(row_seconds=5e-3, cores=2)
    assert simulation.run(2) == 2
    simulation.cpu, simulation.useful = 0.02, 100
    assert simulation.run(4) == 32
    simulation.cpu, simulation.useful = 1.0, 2
    assert simulation.run(4) == 2


def test_workers_leave_when_the_consumer_slows_down(simulate):
    simulation = simulate(row_seconds=1e-3, cores=16)
    assert simulation.run(3) == 16
    simulation.consumer_seconds = 0.01
    assert simulation.run(3) == 1


@pytest.mark.parametrize("least", [0, 1])
def test_an_owner_takes_declared_workers_from_cheap_rows(simulate, least):
    simulation = simulate(row_seconds=2e-6, workers=4, interval=10, least_workers=least)
    assert simulation.run(2) == least


def test_workers_and_chunks_fit_the_memory_budget(simulate):
    ds.config.set_read_ahead_bytes(60 << 20)
    simulation = simulate(row_seconds=1e-3, cores=16, row_bytes=10 << 20)
    assert (simulation.run(5), simulation.settings.chunk_rows) == (3, 1)


def test_chunks_follow_the_cost_of_a_row(simulate):
    simulation = simulate(row_seconds=1e-3)
    simulation.run(2)
    assert simulation.settings.chunk_rows in (39, 40)
    simulation.row_seconds = 1e-4
    simulation.run(2)
    assert simulation.settings.chunk_rows in range(200, 401)


def test_with_an_interval_of_0_declared_workers_change_only_between_epochs(simulate):
    simulation = simulate(row_seconds=1e-3, workers=2, interval=0)
    assert simulation.run(3) == 2
    simulation.tuner.after_epoch()
    assert simulation.settings.workers == 4


def test_without_ownership_declared_workers_stay(simulate):
    assert not simulate(row_seconds=1e-3, workers=2).tuner


@pytest.mark.parametrize(("times_full", "row_bytes", "depth"), [(3, 1, 4), (0, 1, 2), (3, 1e8, 2)])
def test_a_prefetch_deepens_if_it_was_both_empty_and_full(clock, times_full, row_bytes, depth):
    buffer = Buffer("prefetch 1", 2, 0.3, times_full, row_bytes)
    owner = tuner.Tuner([buffer], 0, None, None)
    owner.begin()
    clock.spend(1)
    owner.after_epoch()
    assert buffer.depth == depth


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        (
            "4:memory:/x\n3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "25000"},
            2,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        (None, {}, 8),
    ],
)
def test_the_cores_are_the_least_of_affinity_and_quota(
    tmp_path, monkeypatch, membership, files, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**texts, **({"proc/self/cgroup": membership} if membership else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cores(tmp_path) == cores
