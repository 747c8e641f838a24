"""`orchestra demo`: the promise, shown on a real job with a real kill."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from orchestra.callbacks import ProgressCallback
from orchestra.cli import _digits
from orchestra.cli._digits import DigitsJob
from orchestra.cli._folders import LocalPath
from orchestra.core import TrainerControl, TrainerState, TrainingArguments
from orchestra.runs import Run


class _BarWithAccuracy(ProgressCallback):
    """Shows the latest validation accuracy in the bar, in place of a line for each log."""

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if "eval_accuracy" in kwargs["logs"]:
            accuracy = kwargs["logs"]["eval_accuracy"]
            self.training_bar.set_postfix_str(f"validation {accuracy:.1%}", refresh=False)


@click.command()
@click.option(
    "--output-dir",
    type=LocalPath(file_okay=False),
    default="orchestra-demo",
    show_default=True,
    help="Where the two run folders go.",
)
def demo(output_dir: Path) -> None:
    """Train on digits twice, kill one run, and compare the results.

    \b
    Examples:
      orchestra demo --output-dir /tmp/demo
    """
    if importlib.util.find_spec("sklearn") is None:
        raise click.ClickException(
            "The demo takes its digits from scikit-learn, which is not installed. Install it "
            'with: pip install scikit-learn (or, in a clone of Orchestra: pip install ".[demo]").'
        )
    unbroken_dir, killed_dir = output_dir / "unbroken", output_dir / "killed"

    _heading("1. Training an MLP with dropout and augmentation on handwritten digits")
    unbroken = DigitsJob(str(unbroken_dir), _BarWithAccuracy())
    steps = unbroken.trainer.train().global_step
    state = unbroken.trainer.state
    how = "Stopped early" if steps < state.max_steps else "Finished"
    click.echo(f"{how} at step {steps}; the best model is from step {state.best_global_step}.")

    _heading("2. Training the same job in a child process, and killing it")
    steps_per_epoch = len(unbroken.trainer.get_train_dataloader())
    # Late in the run, while the early-stopping counter is counting.
    _kill_at(killed_dir, steps - 3 * steps_per_epoch - steps_per_epoch // 2)

    _heading('3. Resuming it with resume_from_checkpoint="auto"')
    resumed = DigitsJob(str(killed_dir), _BarWithAccuracy())
    resumed.trainer.train(resume_from_checkpoint="auto")

    _compare(unbroken, resumed)


def _kill_at(run_folder: Path, step: int) -> None:
    command = [sys.executable, "-m", _digits.__name__, str(run_folder), str(step)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        epoch = child.stdout.readline()
        if not epoch:
            raise click.ClickException(f"The child process ended by itself, with {child.wait()}.")
        child.kill()
        child.wait()
    click.echo(
        f"Sent SIGKILL to process {child.pid} inside step {step} (epoch {float(epoch):.2f})."
    )


def _compare(unbroken: DigitsJob, resumed: DigitsJob) -> None:
    jobs = {"unbroken": unbroken, "killed and resumed": resumed}
    folders = [job.trainer.args.output_dir for job in jobs.values()]
    histories = [list(Run(folder).events()) for folder in folders]
    _heading(f"{'':20}{'test accuracy':16}{'weight hash':20}events")
    for (name, job), history in zip(jobs.items(), histories, strict=True):
        click.echo(f"{name:20}{job.test_accuracy():<16.2%}{job.weight_hash():20}{len(history)}")
    if unbroken.weight_hash() != resumed.weight_hash() or histories[0] != histories[1]:
        raise click.ClickException(f"The runs differ. Please report this, with {folders}.")
    click.echo("\nThe weights and the histories are identical.")
    click.echo(f"The run folders are {folders[0]} and {folders[1]}.")


def _heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)
