"""Trains a small CNN on a folder with a subfolder of images for each class.

    python image_folder_cnn.py [FOLDER]

Without a folder it uses scikit-learn's digits. Kill it whenever you like, and run it again.
"""

import sys
from pathlib import Path

import torch
from PIL import Image
from torch import nn

import orchestra
import orchestra.dataset as ds
from orchestra.dataset import vision

SIZE = 16


class Net(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(32 * (SIZE // 4) ** 2, classes)),
        )

    def forward(self, image, labels):
        logits = self.layers(image)
        return {"loss": nn.functional.cross_entropy(logits, labels.long()), "logits": logits}


def write_digits(folder):
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        path = folder / str(label) / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype("uint8")).save(path)
    return folder


def prepared(images, *cropping):
    steps = [vision.Decode(), *cropping, vision.Normalize(127.5, 127.5), vision.HWC2CHW()]
    return images.map(steps, num_parallel_workers=2).rename("label", "labels")


def main(folder):
    torch.set_num_threads(1)  # so small a model gains nothing from the cores that the workers use
    orchestra.set_seed(0)
    images = ds.ImageFolderDataset(folder)
    train, held_out = images.split([0.8, 0.2])
    trainer = orchestra.Trainer(
        Net(classes=len(images.get_class_indexing())),
        orchestra.TrainingArguments(
            "runs/cnn",
            num_train_epochs=4,
            per_device_train_batch_size=32,
            learning_rate=5e-3,
            eval_strategy="epoch",
            save_strategy="epoch",
        ),
        # For photographs, add vision.RandomHorizontalFlip(). A mirrored digit is no digit.
        train_dataset=prepared(train, vision.RandomResizedCrop(SIZE, (0.7, 1), antialias=True)),
        eval_dataset=prepared(
            held_out, vision.Resize(SIZE, antialias=True), vision.CenterCrop(SIZE)
        ),
        compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
    )
    trainer.train(resume_from_checkpoint="auto")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else write_digits(Path("runs/digit_images")))
