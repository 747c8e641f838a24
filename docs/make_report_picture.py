"""Makes docs/report.png: the report of two real runs on scikit-learn's digits, in Chromium.

One run is plain. The other has a knob that raises the noise on its images, and crashes once.
With a folder as its argument, this leaves the runs and the page there.
"""

import io
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright
from sklearn.datasets import load_digits
from torch import nn

import orchestra
import orchestra.dataset as ds
from orchestra.report import write_report

PICTURE = Path(__file__).resolve().with_name("report.png")
WIDTH = 1280


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))

    def forward(self, x: Any, labels: Any) -> dict[str, Any]:
        logits = self.mlp(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


class Steering(orchestra.TrainerCallback):
    def __init__(self, knob: ds.Knob, schedule: dict[int, float], crash_at: int | None) -> None:
        self.knob, self.schedule, self.crash_at = knob, schedule, crash_at

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.crash_at:
            raise MemoryError("staged for the picture")
        if state.global_step in self.schedule:
            self.knob.set(self.schedule[state.global_step])


def add_noise(x: Any, *, noise: float, rng: np.random.Generator) -> Any:
    return x + noise * rng.standard_normal(x.shape, dtype="float32")


def train(folder: str, rate: float, schedule: dict[int, float], crash_at: int | None) -> None:
    orchestra.set_seed(0)
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    noise = ds.Knob("noise", 0.0)
    arguments = orchestra.TrainingArguments(
        folder,
        max_steps=1200,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=100,
        learning_rate=rate,
        warmup_steps=60,
        eval_strategy="steps",
        eval_steps=50,
        save_steps=200,
        metric_for_best_model="accuracy",
        disable_tqdm=True,
    )
    digits = ds.NumpySlicesDataset({"x": x[300:], "labels": y[300:]})
    trainer = orchestra.Trainer(
        Net(),
        arguments,
        train_dataset=digits.map(add_noise, knobs=[noise]),
        eval_dataset=ds.NumpySlicesDataset({"x": x[:300], "labels": y[:300]}),
        compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
        callbacks=[Steering(noise, schedule, crash_at)],
    )
    trainer.remove_callback(orchestra.PrinterCallback)
    trainer.train("auto")


def photograph(page_file: Path) -> Image.Image:
    """Return the page from its top to the end of the section on time."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page(viewport={"width": WIDTH, "height": 1400}, device_scale_factor=1.5)
        page.goto(page_file.resolve().as_uri())
        page.wait_for_selector("body[data-state=drawn]")
        box = page.locator("#time").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": box["y"] + box["height"] + 11}
        return Image.open(io.BytesIO(page.screenshot(clip=clip)))


def main() -> None:
    schedule = {300: 0.1, 500: 0.2, 900: 0.3}
    with suppress(MemoryError):
        train("runs/noisy", 1e-2, schedule, crash_at=740)
    train("runs/noisy", 1e-2, schedule, crash_at=None)
    train("runs/baseline", 3e-3, {}, crash_at=None)
    write_report(["runs/baseline", "runs/noisy"], Path("report.html"))
    picture = photograph(Path("report.html")).convert("RGB")
    picture.quantize(256, Image.Quantize.MEDIANCUT).save(PICTURE, optimize=True)
    print(f"{PICTURE.name}: {PICTURE.stat().st_size / 1000:.0f} KB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(sys.argv[1] if sys.argv[1:] else scratch):
        main()
