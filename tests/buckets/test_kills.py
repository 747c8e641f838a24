"""Jobs that are killed again and again, each time with their disks. `make soak-buckets` has 50."""

import os
import random
import signal
import threading
import time

import pytest

from orchestra import Run
from tests.buckets import layout
from tests.buckets.jobs import resumed_from
from tests.buckets.processes import PATIENCE
from tests.buckets.watching import Watch

KILLS = 50 if os.environ.get("SOAK") else 3
STEPS = 6 * KILLS + 10


def survives(store, url, start):
    """*start* begins an attempt in a folder, and returns its processes."""
    draw, watch = random.Random(0), Watch(store)
    for _ in range(KILLS):
        # A fifth of the kills aim at the resume. The others follow some uploads, at any phase.
        is_early, requests = draw.random() < 0.2, threading.Semaphore(0)

        def count(request, is_early=is_early, requests=requests):
            if is_early or request.method == "PUT":
                requests.release()

        store.fault, jobs = count, start(url)
        for _ in range(draw.randrange(1, 25 if is_early else 45)):
            assert requests.acquire(timeout=PATIENCE), jobs[0].output()
        for job in draw.sample(jobs, len(jobs)):
            time.sleep(draw.uniform(0, 0.02))
            job.kill()
        assert -signal.SIGKILL in [job.wait() for job in jobs], jobs[0].output()
        assert not any("damage" in job.output() for job in jobs)

    store.fault = lambda request: None
    assert [job.result() for job in start(url)] == [job.result() for job in start("unbroken")]
    assert watch.problems == []
    assert watch.newest_step == STEPS
    assert Run(url).diff("unbroken").same_history
    assert Run(url).verify() == []
    assert layout.litter(store) == set()
    places = set(resumed_from(url)) - {None}
    print(f"{KILLS} kills over {STEPS} steps; resumes from {len(places)} different checkpoints.")
    assert len(places) >= KILLS / 5


@pytest.mark.parametrize("workers", [pytest.param(None, marks=pytest.mark.long), 2])
def test_one_process(store, url, plain_jobs, workers):
    survives(store, url, lambda folder: [plain_jobs.start("fragile", folder, STEPS, workers)])


@pytest.mark.long
def test_two_ranks_with_caches_of_their_own(store, url, torch_jobs):
    def start(folder):
        return torch_jobs.start_ranks(2, "fragile", folder, STEPS, keeps_pace=True, save_async=True)

    survives(store, url, start)
