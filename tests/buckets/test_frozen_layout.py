"""This release opens and resumes the objects that each format's first release put in a bucket."""

import pytest

from orchestra import Run
from tests.formats import observing
from tests.formats.test_frozen import HERE, assert_same, load


@pytest.mark.parametrize(
    "folder", [path.parent for path in HERE.glob("v*/*/objects")], ids=lambda path: path.parent.name
)
def test_the_objects_open_whole_and_resume_to_the_unbroken_run(folder, store, url, monkeypatch):
    for name, metadata in load(folder / "metadata.json").items():
        data = (folder / "objects" / name).read_bytes()
        store.client.put_object(
            Bucket=store.bucket, Key=f"run/{name}", Body=data, Metadata=metadata
        )
    unbroken = load(folder / "unbroken.json")
    monkeypatch.setenv("RUN_URL", url)
    assert Run(url).verify() == []
    assert_same(observing.opened(url), load(folder / "opened.json"))

    resumed = observing.finished(url, observing.train(unbroken.pop("job")))

    assert_same(resumed, unbroken, recomputed=True)
    origins = [each.resumed_from for each in Run(url).events("run.attempt_started")]
    assert origins[-1] == "resume-6"
