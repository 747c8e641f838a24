"""A run in a bucket goes on from any machine, with what that has or lacks."""

import os
import shutil
import signal
from pathlib import Path

import pytest

import orchestra
from orchestra import Run
from orchestra.errors import BucketError, DamagedCheckpointError, ResumeError, RunTakenOverError
from tests.buckets import layout
from tests.buckets.jobs import (
    STEPS,
    WITH_BEST,
    assert_as_unbroken,
    crashed,
    job,
    new_machine,
    resumed_from,
    trained,
)
from tests.support.toys import on, saves


def test_the_automatic_interval_knows_of_the_kills_on_other_machines(url):
    for step in (3, 6):
        crashed(url, step, save_strategy="no")
        new_machine()
    trainer = trained(url, save_strategy="no", save_every_seconds="auto")

    assert {each.kills for each in Run(url).events(orchestra.events.SaveIntervalChosen)} == {2}
    assert_as_unbroken(trainer, url, save_strategy="no")


def downloads(store):
    found = (each.path for each in store.requests if each.method == "GET")
    return [path for path in found if "/.objects/" in path and "?" not in path]


@pytest.mark.parametrize(
    "arguments",
    [{}, {"save_total_limit": 1, "save_async": True}, {**WITH_BEST, "save_total_limit": 2}],
    ids=str,
)
def test_each_attempt_is_on_a_machine_that_has_nothing(url, store, arguments, warnings_logged):
    for step in (1, 5, 9):
        crashed(url, step, **arguments)
        new_machine()
    trainer = trained(url, **arguments)

    assert_as_unbroken(trainer, url, **arguments)
    assert resumed_from(url) == [None, None, "checkpoint-4", "checkpoint-8"]
    assert layout.saves(store) == saves(next(Path().glob("unbroken-*")))
    assert layout.litter(store) == set()
    assert warnings_logged() == []
    assert not Path("s3:").exists()


def test_a_new_machine_downloads_one_checkpoint_and_a_good_cache_nothing(url, store):
    crashed(url, 9)
    newest = layout.keys_of(layout.index(store, "checkpoint-8")["files"])
    new_machine()
    store.reset()
    crashed(url, 9)
    of_saves = [p for p in downloads(store) if "/saves/" in p and not p.endswith("index.json")]
    assert {path.split("/", 2)[2] for path in of_saves} == newest

    store.reset()
    trainer = trained(url)
    assert downloads(store) == []
    assert_as_unbroken(trainer, url)


def test_a_stale_cache_is_not_trusted(url):
    first = os.environ["ORCHESTRA_CACHE_DIR"]
    crashed(url, 9, learning_rate=0.5)
    new_machine()
    trained(url, resume=None, max_steps=6, lr_scheduler_type="constant")

    os.environ["ORCHESTRA_CACHE_DIR"] = first
    trainer = trained(url, lr_scheduler_type="constant")
    assert resumed_from(url) == [None, "checkpoint-6"]
    assert trainer.model.params["w"].tolist() == (
        trained("local", lr_scheduler_type="constant").model.params["w"].tolist()
    )


@pytest.mark.parametrize("name", ["checkpoint-8/model.safetensors", "journal/000001.jsonl"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"?" * 80)])
def test_damage_to_the_cache_is_mended_from_the_bucket(url, store, name, harm, warnings_logged):
    crashed(url, 9)
    harm(Path(job(url).args.output_dir, name))
    shutil.rmtree(Path(job(url).args.output_dir, "checkpoint-2"))

    assert_as_unbroken(trained(url), url)
    assert resumed_from(url) == [None, "checkpoint-8"]
    assert "checkpoint-2" in layout.saves(store)
    assert warnings_logged() == []


def test_a_run_that_was_deleted_in_the_bucket_does_not_come_back_from_the_cache(url, store):
    crashed(url, 9)
    for key in store.objects():
        store.client.delete_object(Bucket=store.bucket, Key=key)
    trained(url)
    assert resumed_from(url) == [None]


@pytest.mark.parametrize("is_deleted", [False, True])
def test_damage_in_the_bucket_costs_one_checkpoint(url, store, is_deleted, warnings_logged):
    crashed(url, 9)
    files = layout.index(store, "checkpoint-8")["files"]
    [key] = layout.keys_of({"": files["model.safetensors"]})
    store.write(key, store.read(key)[:-4] + bytes(4))
    if is_deleted:
        store.client.delete_object(Bucket=store.bucket, Key=key)
    new_machine()
    with pytest.raises(DamagedCheckpointError, match=r"model\.safetensors"):
        trained(url, resume=f"{url}/checkpoint-8")

    assert_as_unbroken(trained(url), url)
    assert resumed_from(url) == [None, "checkpoint-6"]
    assert "Falling back to checkpoint-6" in warnings_logged()[0]


def test_a_new_run_and_a_rewind_set_aside_what_this_machine_never_had(url, store):
    trained(url, max_steps=4)
    old = layout.index(store, "checkpoint-2")
    new_machine()
    crashed(url, 7, resume=None)
    new_machine()
    trainer = trained(url, resume=f"{url}/checkpoint-4")

    assert layout.index(store, "previous/001/checkpoint-2") == old
    assert {"previous/001/journal", "previous/002/checkpoint-6"} <= {*layout.saves(store)}
    assert_as_unbroken(trainer, url)
    assert layout.litter(store) == set()


@pytest.mark.parametrize("is_local", [False, True])
def test_a_checkpoint_in_a_bucket_starts_another_run_with_its_best(url, is_local):
    crashed(url, 9, **WITH_BEST)
    new_machine()
    target = "local" if is_local else f"{url}-2"
    trainer = trained(target, resume=f"{url}/checkpoint-8", **WITH_BEST)
    assert (
        trainer.model.params["w"].tolist() == trained("a", **WITH_BEST).model.params["w"].tolist()
    )
    assert Run(target).verify() == []


def test_what_is_not_there_is_named_by_its_url(url):
    with pytest.raises(ResumeError, match=f"no checkpoint in {url}"):
        trained(url, resume=True)
    with pytest.raises(ResumeError, match=f"'{url}/checkpoint-2': there is no such"):
        trained(url, resume=f"{url}/checkpoint-2")


def test_leaving_for_a_signal_waits_for_the_upload(url, store):
    def terminate(state, control, **_):
        if state.global_step == 7:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        trained(url, on("on_step_end", terminate))
    assert "resume-7" in layout.saves(store)
    new_machine()
    assert_as_unbroken(trained(url), url)
    assert resumed_from(url) == [None, "resume-7"]


def test_a_second_writer_takes_over_and_the_first_changes_nothing(url, store):
    seen = {}

    def take_over(state, control, **_):
        if state.global_step == 5:
            first.save_state()  # which waits for the uploads
            new_machine()
            seen["trainer"] = trained(url)
            seen["objects"], seen["head"] = store.objects(), store.read("run/HEAD")
            Path(first.args.output_dir, "late.txt").write_text("of the first")

    first = job(url, on("on_step_end", take_over), learning_rate=0.1)
    with pytest.raises(RunTakenOverError, match=f"has taken {url} over"):
        first.train("auto")

    assert (store.objects(), store.read("run/HEAD")) == (seen["objects"], seen["head"])
    assert resumed_from(url) == [None, "checkpoint-4"]
    assert_as_unbroken(seen["trainer"], url)


def test_a_loop_of_ones_own(url):
    def attempt(last):
        stats = {"total": 0}
        with orchestra.LiveRun(url, {"stats": stats}, save_steps=2) as run:
            for step in run.steps(STEPS):
                stats["total"] += step
                if step == last:
                    raise RuntimeError
        return stats["total"]

    with pytest.raises(RuntimeError):
        attempt(6)
    new_machine()
    assert attempt(None) == sum(range(STEPS + 1))
    assert resumed_from(url) == [None, "checkpoint-4"]


def test_objects_that_no_run_could_use_are_left_alone(url, store):
    store.write("copy/checkpoint-2/manifest.json", b"{}")
    with pytest.raises(BucketError, match="as plain objects"):
        trained(url.replace("/run", "/copy"))

    trained(url, max_steps=2)
    store.write("run/HEAD", store.read("run/HEAD").replace(b"checkpoint-2", b"checkpoint-3"))
    before = store.objects()
    with pytest.raises(BucketError, match="HEAD is damaged"):
        trained(url)
    store.client.delete_object(Bucket=store.bucket, Key="run/HEAD")
    with pytest.raises(BucketError, match="but no HEAD"):
        trained(url)
    assert store.objects().keys() == before.keys() - {"run/HEAD"}
