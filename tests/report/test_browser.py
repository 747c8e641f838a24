"""The page in headless Chromium. Each test also fails on a console error or a request."""

import math
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import orchestra.dataset as ds
from orchestra import events
from orchestra.journal import JournalWriter
from tests.cli.commands import cli
from tests.report.parts import eventful, scripted
from tests.support.toys import Crash, CrashAt, make_trainer, on

MARKUP = '</script><!--<img src="x" onerror="window.ran=1"><a href="x">&amp;%{y}$x$</a>'
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
RANGES = "[...document.querySelectorAll('.chart')].map((chart) => chart.layout.xaxis.range)"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        required = os.environ.get("ORCHESTRA_REQUIRE_CHROMIUM")
        (pytest.fail if required else pytest.skip)("There is no chromium on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def opened(browser):
    """A function that reports on folders, and returns the page once it is drawn."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    address = Path("report.html").resolve().as_uri()
    problems = []
    page.on(
        "console", lambda said: said.type in ("error", "warning") and problems.append(said.text)
    )
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: request.url != address and problems.append(request.url))

    def open_report(*folders):
        cli("report", *folders)
        page.goto(address)
        assert not problems
        page.wait_for_selector("body[data-state=drawn]")
        return page

    yield open_report
    page.close()
    assert not problems


def point_at(page, locator):
    box = locator.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def test_runs_are_overlaid_and_zoom_together(opened):
    eventful("first")
    profiler = ds.profiling_manager()
    profiler.init()
    profiler.start()
    scripted("second", [1.0] * 20 + [math.nan] * 5).train()
    profiler.stop()
    page = opened("first", "second")
    expect(page.locator("#pipeline")).to_contain_text("The bottleneck is")
    expect(page.locator("#pipeline tbody tr").first).to_contain_text("source 1")
    expect(page.locator("#settings thead").first).to_have_text("Settingfirstsecond")
    titles = ["eval_loss", "Learning rate", "Gradient norm", "Knob: noise"]
    expect(page.locator("#grid h3")).to_have_text(titles)
    lines = [chart.locator("path.js-line").count() for chart in page.locator(".chart").all()]
    assert lines == [2, 1, 2, 2, 1]
    key = ["Save", "Knob set", "Resume", "Crash", "Best step", "Spike", "Loss not finite"]
    expect(page.locator("#key li")).to_have_text(key)

    box = page.locator("#loss").bounding_box()
    page.mouse.move(box["x"] + 0.25 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"] + 100, steps=3)
    page.mouse.up()
    page.wait_for_function(f"() => {RANGES}.every(([from, to]) => from > 5 && to < 25)")
    assert page.evaluate("document.getElementById('loss').layout.yaxis.range[1]") < 2
    page.get_by_role("button", name="Reset zoom").click()
    page.wait_for_function(f"() => {RANGES}.every(([from, to]) => from < 1 && to > 40)")
    page.get_by_role("link", name="33", exact=True).click()
    page.wait_for_function(f"() => {RANGES}.every(([, to]) => to === 83)")

    page.get_by_label("Log scale").check()
    assert page.evaluate("document.getElementById('loss').layout.yaxis.type") == "log"
    page.get_by_role("checkbox", name="second").uncheck()
    expect(page.locator("#loss path.js-line")).to_have_count(1)


def test_text_from_a_run_stays_text(opened, monkeypatch):
    def tune(self, event):
        record(self, event)
        if isinstance(event, events.EpochBegan):
            record(
                self, events.StageTuned(stage=MARKUP, setting="depth", old=1, new=2, reason=MARKUP)
            )

    def fail(state, control, **_):
        trainer.log({MARKUP: 1.0})
        knob.set(MARKUP)
        if state.global_step == 8:
            raise ValueError(MARKUP)

    record = JournalWriter.record
    monkeypatch.setattr(JournalWriter, "record", tune)
    folder, file = "<b>run&lt;%{x}", Path("<img src=x>.txt")
    file.write_text("a\nb\n")
    knob = ds.Knob("style", "plain")
    data = ds.TextFileDataset(str(file)).map(lambda text, *, style: np.zeros(1), knobs=[knob])
    callbacks = [on("on_step_end", fail)]
    trainer = scripted(
        folder, [math.nan] + [1.0] * 9, data=data, callbacks=callbacks, run_name=MARKUP
    )
    with pytest.raises(ValueError, match="script"):
        trainer.train()
    page = opened(folder)
    for section in ("grid", "pipeline", "attempts", "settings"):
        expect(page.locator(f"#{section}")).to_contain_text(MARKUP)
    expect(page.locator("#runs")).to_contain_text(folder)
    expect(page.locator("#worst")).to_contain_text(file.name)
    point_at(page, page.locator("#loss .xy2 .trace").nth(1).locator(".point"))
    expect(page.locator("#loss .hovertext")).to_contain_text(f"{folder}, step 8")
    expect(page.locator("#loss .hovertext")).to_contain_text(f"ValueError: {MARKUP}")
    assert page.locator("img, svg a").count() == 0
    assert page.evaluate("window.ran") is None
    policy = page.locator("meta[http-equiv]").get_attribute("content")
    assert policy.startswith("default-src 'none'; script-src 'sha256-")


def test_a_run_with_no_step(opened):
    with pytest.raises(Crash):
        make_trainer(callbacks=[CrashAt(0, "on_train_begin")]).train()
    expect(opened("run").locator("#loss-note")).to_have_text("No step has finished yet.")
