import sys
import textwrap
from importlib import metadata

import numpy as np
import pytest
from click.testing import CliRunner

import orchestra
import orchestra.dataset as ds
from orchestra.errors import PluginError
from orchestra.support import plugins
from tests.support.toys import linear_model, make_trainer

main = metadata.entry_points(group="console_scripts")["orchestra"].load()

PLAIN = """
    import orchestra
    class Stopper(orchestra.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = True
"""


@pytest.fixture(autouse=True)
def _nothing_registered(monkeypatch):
    monkeypatch.setattr(plugins, "_registered", {})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution of one module, as pip would."""
    packages = []

    def lay_out(package, source, **entry_points):
        info = tmp_path / f"{package}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        lines = [f"{name} = {package}{target}" for name, target in entry_points.items()]
        (info / "entry_points.txt").write_text("\n".join(["[orchestra.plugins]", *lines]))
        (tmp_path / f"{package}.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)
        packages.append(package)

    yield lay_out
    for package in packages:
        sys.modules.pop(package, None)


def counter(name="count"):
    @orchestra.register_callback(name)
    class Counter(orchestra.TrainerCallback):
        steps = 0

        def on_step_end(self, args, state, control, **kwargs):
            self.steps += 1

    return Counter


@pytest.mark.parametrize(
    "naming", [{"callbacks": ["count"]}, {"report_to": ["count", "count"]}, {"report_to": "count"}]
)
def test_a_registered_callback_runs_only_where_it_is_named(naming):
    cls = counter()
    assert make_trainer().pop_callback(cls) is None
    trainer = make_trainer(**naming)
    trainer.train()
    assert trainer.pop_callback(cls).steps == 15
    assert trainer.pop_callback(cls) is None


def test_an_entry_point_may_be_a_plain_class_or_a_module_that_registers(install):
    install("plain_one", PLAIN, stop=":Stopper")
    install("other_one", PLAIN + '    orchestra.register_callback("halt")(Stopper)', halt="")
    make_trainer().train()
    assert not {"plain_one", "other_one"} & sys.modules.keys()
    for name in ("stop", "halt", "halt"):
        assert make_trainer(callbacks=[name]).train().global_step == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import no_such_library", "No module named"), ("Stopper = 3", "registers nothing")],
)
def test_a_broken_plugin_fails_only_when_it_is_asked_for(install, source, cause):
    install("broken_one", source, broken=":Stopper")
    install("plain_one", PLAIN, stop=":Stopper")
    assert make_trainer(callbacks=["stop"]).train().global_step == 1
    assert CliRunner().invoke(main, ["plugins"]).exit_code == 0
    with pytest.raises(PluginError, match=f"'broken' of broken_one 1.0.*{cause}"):
        make_trainer(report_to="broken")
    checked = CliRunner().invoke(main, ["plugins", "--check"])
    assert checked.exit_code == 1
    assert cause in checked.output


def test_a_name_that_two_claim_is_an_error(install):
    install("plain_one", PLAIN, stop=":Stopper", count=":Stopper", csv=":Stopper")
    install("other_one", PLAIN, stop=":Stopper")
    counter()
    for name, claimants in [
        ("stop", "other_one 1.0.* and plain_one 1.0"),
        ("count", "plain_one 1.0.* and .*Counter"),
        ("csv", "built in.* and plain_one 1.0"),
    ]:
        with pytest.raises(PluginError, match=f"'{name}' is claimed by {claimants}"):
            make_trainer(callbacks=[name])
    assert "'stop' is claimed by" in CliRunner().invoke(main, ["plugins"]).output


def test_a_taken_name_cannot_be_registered_except_by_the_same_code_again():
    counter()
    again = counter()
    assert make_trainer(callbacks=["count"]).pop_callback(again)
    for name in ("count", "tensorboard", "none"):
        with pytest.raises(PluginError, match=f"'{name}' already belongs to"):
            orchestra.register_source(name)(list)


def test_a_misspelt_hook_is_warned_of_once_when_it_is_registered(warnings_logged):
    @orchestra.register_callback("typo")
    class Typo(orchestra.TrainerCallback):
        def on_step_ended(self, args, state, control, **kwargs): ...

    [warning] = warnings_logged()
    assert "Typo.on_step_ended is not a hook" in warning
    assert "Did you mean 'on_step_end'?" in warning
    make_trainer(callbacks=["typo"])
    assert warnings_logged() == [warning]


def test_an_unregistered_callback_is_warned_of_only_for_a_near_miss(warnings_logged):
    methods = dict.fromkeys(["on_evalute", "on_doorbell"], lambda *_, **__: None)
    make_trainer(callbacks=[type("Mine", (orchestra.TrainerCallback,), methods)])
    [warning] = warnings_logged()
    assert "on_evalute" in warning


def test_a_failure_of_what_report_to_names_does_not_end_training(warnings_logged):
    @orchestra.register_callback("flaky")
    class Flaky(orchestra.TrainerCallback):
        def on_log(self, args, state, control, **kwargs):
            raise ConnectionError("no route")

    assert make_trainer(report_to="flaky", logging_steps=1).train().global_step == 15
    [warning] = warnings_logged()
    assert "Flaky failed" in warning
    assert "no route" in warning
    with pytest.raises(ConnectionError):
        make_trainer(callbacks=["flaky"]).train()


def test_a_source_may_return_rows_and_a_backend_a_known_model():
    orchestra.register_source("squares")(lambda count: [(i * i,) for i in range(count)])
    assert sorted(int(x) for [x] in ds.load("squares", count=3)) == [0, 1, 4]

    orchestra.register_backend("boxed")(lambda box: box["model"])
    box = {"model": linear_model()}
    make_trainer(trainer={"model": box, "backend": "boxed"}).train()
    assert np.all(box["model"].params["w"] != 0)


@pytest.mark.parametrize(
    ("ask", "error", "text"),
    [
        (lambda: make_trainer(report_to="tensorbord"), PluginError, "Did you mean 'tensorboard'"),
        (lambda: make_trainer(report_to="all"), ValueError, "Name the trackers"),
        (lambda: make_trainer(callbacks=["zzz"]), PluginError, "the plugins are count, csv"),
        (lambda: ds.load("count"), PluginError, "needs a source, but 'count' is a callback"),
        (lambda: orchestra.register_callback(dict), TypeError, "needs a name"),
        (lambda: orchestra.register_callback("x")(dict), TypeError, "not a callback class"),
    ],
)
def test_mistakes_are_named(ask, error, text):
    counter()
    with pytest.raises(error, match=text):
        ask()
