"""JPEG files of 500 x 375: decode, random resized crop to 224, flip, batches of 64, on two workers.
tf.data decodes only the crop, and SPDL runs simplejpeg and OpenCV with a batch a task. The peers'
crops are drawn beforehand, untimed. Only Pillow's resize antialiases.
"""

import math
import random
from functools import partial

import numpy as np

from benchmarks.peers import reading
from benchmarks.peers.definitions import Target, Workload

IMAGES, WIDTH, HEIGHT, SIDE, BATCH, WORKERS = 1024, 500, 375, 224, 64, 2


def path_of(shared, number):
    """Each image is a class of its own, so that its label tells which it is."""
    return shared / "images" / f"{number:04}" / "image.jpg"


def write_images(shared):
    from PIL import Image

    rng = np.random.default_rng(0)
    for number in range(IMAGES):
        (path := path_of(shared, number)).parent.mkdir(parents=True)
        small = Image.fromarray(rng.integers(0, 256, (47, 62, 3), np.uint8))
        small.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC).save(path, quality=90)


def random_window():
    """Return top, left, height and width, distributed as `RandomResizedCrop`'s are."""
    while True:
        area = WIDTH * HEIGHT * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if height <= HEIGHT and width <= WIDTH:
            top, left = random.randint(0, HEIGHT - height), random.randint(0, WIDTH - width)
            return top, left, height, width


def shuffled_jobs(folder):
    """Return the path, window, flip and label of each image."""
    random.seed(0)
    return [
        (str(path_of(folder.parent, number)), random_window(), random.random() < 0.5, number)
        for number in random.sample(range(IMAGES), IMAGES)
    ]


def inspect(batches):
    labels, right = [], True
    for images, numbers in batches:
        labels.append(numbers)
        right &= images.shape[1:] == (SIDE, SIDE, 3) and images.dtype == np.uint8
        right &= all(image[::16, ::16].std() > 10 for image in images)
    return reading.order_of(labels) | {"uint8 crops, none blank": right}


# Now and then tf.data runs an epoch on one core, so the median has to be of several.
rate = partial(reading.read_rate, inspect=inspect, seconds=4)


def batch_with_opencv(jobs):
    import cv2
    import simplejpeg

    cv2.setNumThreads(0)
    images = np.empty((len(jobs), SIDE, SIDE, 3), np.uint8)
    for image, (path, (top, left, height, width), flip, _) in zip(images, jobs, strict=True):
        with open(path, "rb") as file:
            whole = simplejpeg.decode_jpeg(file.read())
        cv2.resize(whole[top : top + height, left : left + width], (SIDE, SIDE), dst=image)
        if flip:
            cv2.flip(image, 1, dst=image)
    return images, np.array([label for *_, label in jobs])


def batches_of_jobs(folder):
    jobs = shuffled_jobs(folder)
    return [jobs[start : start + BATCH] for start in range(0, IMAGES, BATCH)]


def with_one_thread(folder):
    one_core, work = rate(partial(map, batch_with_opencv, batches_of_jobs(folder)))
    return WORKERS * one_core, work


def with_orchestra(folder):
    import orchestra.dataset as ds
    from orchestra.dataset import vision

    steps = [vision.Decode(), vision.RandomResizedCrop(SIDE), vision.RandomHorizontalFlip()]
    files = ds.ImageFolderDataset(folder.parent / "images", num_parallel_workers=WORKERS)
    return rate(reading.epochs_of(files.map(steps, num_parallel_workers=WORKERS).batch(BATCH)))


def with_tf_data(folder):
    import tensorflow as tf

    def load(path, window, flip, label):
        crop = tf.io.decode_and_crop_jpeg(tf.io.read_file(path), window, channels=3)
        image = tf.cast(tf.image.resize(crop, (SIDE, SIDE)), tf.uint8)
        return tf.cond(flip, lambda: tf.reverse(image, [1]), lambda: image), label

    columns = tuple(map(list, zip(*shuffled_jobs(folder), strict=True)))
    rows = tf.data.Dataset.from_tensor_slices(columns).map(load, tf.data.AUTOTUNE)
    batches = rows.batch(BATCH).prefetch(tf.data.AUTOTUNE)
    return rate(lambda: batches)


def with_spdl(folder):
    from spdl.pipeline import PipelineBuilder

    tasks = batches_of_jobs(folder)

    def epoch():
        builder = PipelineBuilder().add_source(tasks).pipe(batch_with_opencv, concurrency=WORKERS)
        pipeline = builder.add_sink(WORKERS).build(num_threads=WORKERS)
        with pipeline.auto_stop():
            yield from pipeline

    return rate(epoch)


def with_dataloader(folder):
    from PIL import Image
    from torch.utils.data import DataLoader

    jobs = shuffled_jobs(folder)

    def load(index):
        path, (top, left, height, width), flip, label = jobs[index]
        box = (left, top, left + width, top + height)
        image = Image.open(path).resize((SIDE, SIDE), Image.Resampling.BILINEAR, box)
        return np.array(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image), label

    # The default collator stacks straight into shared memory, which is best for large rows.
    rows = reading.Rows(IMAGES, load)
    loader = DataLoader(rows, BATCH, num_workers=WORKERS, persistent_workers=True)
    return rate(lambda: loader)


WORKLOAD = Workload(
    description=__doc__,
    unit="images/s",
    work=reading.full_epoch(IMAGES, BATCH) | {"uint8 crops, none blank": True},
    prepare=write_images,
    limit={"Twice one thread of simplejpeg and OpenCV": with_one_thread},
    orchestra={"Orchestra": with_orchestra},
    peers={"tf.data": with_tf_data, "SPDL": with_spdl, "DataLoader and Pillow": with_dataloader},
    targets=[
        Target("Orchestra", ["tf.data"], at_least=1.2),
        Target("Orchestra", ["DataLoader and Pillow"], at_least=1.8),
    ],
)
