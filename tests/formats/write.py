"""Freezes the jobs that have no folder yet: `python -m tests.formats.write v2`.

To write an unreleased format again, delete its folder first. See docs/format.md.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path
from unittest import mock

import attrs

import orchestra.dataset as ds
from orchestra import Run
from tests.buckets.store import Store
from tests.formats import observing
from tests.formats.jobs import iterators
from tests.ranks.launching import LOOPBACK, PATIENCE, ROOT

HERE = Path(__file__).parent
# A journal has the absolute paths of its data files and of a fork's parent. These name nobody.
SCRATCH = Path("/tmp/orchestra-formats")
KILL, TERM = signal.SIGKILL, signal.SIGTERM
STOPS = {
    "mixed": [(KILL, 6), (KILL, 10)],
    "guarded": [(TERM, 9)],
    "torch_model": [(TERM, 2)],
    "jax_model": [(KILL, 6)],
    "fit": [(TERM, 6)],
    "sharded": [(TERM, 2)],
    "csv_utf8": [(KILL, 3)],
    "csv_utf16": [(KILL, 4)],
    "csv_1252": [(KILL, 2)],
    "text_gzip": [(KILL, 2)],
    "json_lines": [(KILL, 8)],
    "parquet": [(KILL, 3), (KILL, 7)],
    "own_loop": [(KILL, 8)],
    "further_parts": [(TERM, 3)],
    "found_state": [(KILL, 7), (KILL, 6)],
    "averaged": [(TERM, 6)],
    "adopted": [(KILL, 6)],
    "corpus": [(KILL, 7)],
    "steered": [(KILL, 7)],
    "invariant": [(TERM, 3)],
    "in_bucket": [(TERM, 6)],
}
"""For each job, the signal that ends each of its attempts, and the step."""
RANKS = {"sharded": 2, "invariant": 2}
BUCKET_JOB = "in_bucket"
FORKED_JOB, FORKED_STEP = "guarded", 8


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the new folder in tests/formats, such as v2")
    parser.add_argument("--add", action="store_true", help="add the jobs that the folder lacks")
    given = parser.parse_args(arguments)
    target = HERE / given.name
    missing = [job for job in STOPS if not any(HERE.glob(f"v[0-9]*/{job}"))]
    if not target.match("v[0-9]*"):
        parser.error(f"The tests would not find {target.name}. Use v and a number.")
    if target.exists() and not (given.add and missing):
        parser.error(f"{target} is frozen. Choose the next number, or delete it if unreleased.")
    if given.add and formats_of(target) != observing.formats():
        parser.error(f"{target} is not of the format that this version writes.")
    if SCRATCH.exists():
        parser.error(f"{SCRATCH} exists. Delete it, unless another of these commands is running.")
    SCRATCH.mkdir(mode=0o700)
    try:
        with chdir(SCRATCH):
            (draft := SCRATCH / "draft").mkdir()
            write_runs(draft, missing)
            if not given.add:
                write_the_rest(draft)
        refuse_own_paths(draft)
        size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
        # An added folder has sums of its own, so that the format's list stays as it is.
        for folder in list(draft.iterdir()) if given.add else [draft]:
            (folder / observing.SUMS).write_text(observing.sums(folder))
            shutil.copytree(folder, target / folder.relative_to(draft))
    finally:
        shutil.rmtree(SCRATCH)
    print(f"Wrote {size // 1000} kB to {target}.")


def formats_of(frozen):
    path = frozen / "versions.json"
    return json.loads(path.read_text())["formats"] if path.exists() else None


def write_runs(draft, jobs):
    for job in jobs:
        if job == BUCKET_JOB:
            write_objects(draft / job, job)
            continue
        whole, broken = Path(f"{job}-unbroken"), Path(job)
        attempt(whole, job)
        weights = json.loads((whole / "weights.json").read_text())
        unbroken = observing.finished(whole / "run", weights)
        for sent, step in STOPS[job]:
            attempt(broken, job, sent, step)
            if sent == KILL:
                tear(max(broken.glob("run/journal/*.jsonl")))
        keep(broken / "run", draft / job, job, unbroken)
        if (broken / "data").exists():
            shutil.copytree(broken / "data", draft / job / "data")
        if job == FORKED_JOB:
            Run(broken / "run").fork(FORKED_STEP, "fork")
            keep(Path("fork"), draft / "fork", job, unbroken)


def write_objects(folder, job):
    """Keep what the job leaves in a bucket, on an S3 server of this process."""
    others = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")}
    with Store().serving() as store, mock.patch.dict(os.environ, others, clear=True):
        os.environ.update(store.environment, ORCHESTRA_CACHE_DIR=str(SCRATCH / "cache"))
        bucket = store.new_bucket()
        os.environ["RUN_URL"] = whole = f"{bucket}/unbroken"
        attempt(Path(job), job)
        unbroken = observing.finished(whole, json.loads(Path(job, "weights.json").read_text()))
        os.environ["RUN_URL"] = broken = f"{bucket}/run"
        for sent, step in STOPS[job]:
            attempt(Path(job), job, sent, step)
        metadata = {}
        for key in store.objects("run/"):
            name = key.removeprefix("run/")
            (path := folder / "objects" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(store.read(key))
            metadata[name] = store.client.head_object(Bucket=store.bucket, Key=key)["Metadata"]
        dump(folder / "metadata.json", metadata)
        dump(folder / "opened.json", observing.opened(broken))
        dump(folder / "unbroken.json", {"job": job, **unbroken})


def write_the_rest(draft):
    frozen = {formats_of(each)["iterator"] for each in HERE.glob("v[0-9]*")}
    if observing.formats()["iterator"] not in frozen:
        dump(draft / "iterators.json", {name: iterator_state(name) for name in iterators.PLANS})
    dump(draft / "versions.json", {"formats": observing.formats(), "events": declared_events()})


def attempt(folder, job, sent=None, step=None):
    folder.mkdir(exist_ok=True)
    ranks, stop = RANKS.get(job, 1), [sent.name, str(step)] if sent else []
    command = [sys.executable, "-m", "tests.formats.attempt", job, *stop]
    common = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    with ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            own = {**common, "RANK": str(rank)} | ({"LOCAL_RANK": str(rank)} if ranks > 1 else {})
            process = subprocess.Popen(command, cwd=folder, env=own, stdout=subprocess.DEVNULL)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        statuses = {process.wait(PATIENCE) for process in processes}
    if statuses != {{None: 0, KILL: -KILL, TERM: 128 + TERM}[sent]}:
        sys.exit(f"The attempt {[job, *stop]} ended with the status {statuses}.")


def tear(segment):
    """Cut into the last line, since a kill hardly ever lands inside a write."""
    os.truncate(segment, segment.stat().st_size - 30)


def keep(run, folder, job, unbroken):
    shutil.copytree(run, folder / "run")
    dump(folder / "opened.json", observing.opened(run))
    dump(folder / "unbroken.json", {"job": job, "ranks": RANKS.get(job, 1), **unbroken})


def iterator_state(name):
    ds.config.set_seed(5)
    with iterators.iterator(name) as rows:
        list(rows)
        for _ in range(5):
            next(rows)
        return {"state": json.loads(json.dumps(rows.state_dict())), "rest": iterators.rest_of(rows)}


def declared_events():
    return {
        kind: {"version": cls.version, "fields": list(attrs.fields_dict(cls))}
        for kind, cls in sorted(observing.event_classes().items())
    }


def refuse_own_paths(draft):
    places = [os.fsencode(f"{each}/") for each in (ROOT, Path.home(), sys.prefix)]
    for path in filter(Path.is_file, draft.rglob("*")):
        if found := [each for each in places if each in path.read_bytes()]:
            sys.exit(f"{path} has a path of this machine: {found[0].decode()}")


def dump(path, parts):
    """Write JSON with a line for each item of each part, which is small and still readable."""

    def text(value):
        return json.dumps(value, separators=(",", ":"))

    def lines(part):
        if isinstance(part, list):
            return "[\n" + ",\n".join(map(text, part)) + "\n]"
        if isinstance(part, dict):
            return "{\n" + ",\n".join(f"{text(k)}:{text(v)}" for k, v in part.items()) + "\n}"
        return text(part)

    path.write_text("{" + ",\n".join(f"{text(k)}:{lines(v)}" for k, v in parts.items()) + "}\n")


if __name__ == "__main__":
    main()
