"""The transforms of decoded images."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from orchestra.dataset import vision
from orchestra.dataset.vision import (
    HWC2CHW,
    CenterCrop,
    Decode,
    Normalize,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from tests.vision.pictures import noise

ON_PIXELS = [
    Resize(8),
    Resize((5, 7), antialias=True),
    CenterCrop(8),
    RandomResizedCrop(8),
    RandomHorizontalFlip(1),
    Normalize(127.5, 127.5),
    HWC2CHW(),
]


@pytest.mark.parametrize(
    ("size", "shape", "expected"),
    [(10, (20, 41), (10, 20)), (10, (41, 20, 3), (20, 10, 3)), ((6, 9), (20, 4, 1), (6, 9, 1))],
)
@pytest.mark.parametrize("antialias", [False, True])
def test_an_int_is_the_shorter_side_and_a_pair_is_height_and_width(
    size, shape, expected, antialias
):
    assert Resize(size, antialias=antialias)(np.zeros(shape, np.uint8)).shape == expected


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("channels", [1, 3, 4, 6])
@pytest.mark.parametrize("antialias", [False, True])
def test_resizing_agrees_with_torch(dtype, channels, antialias):
    image = np.dstack([noise(40, 60), noise(40, 60, seed=1)])[..., :channels].astype(dtype)
    tensor = torch.tensor(image.astype(np.float32)).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(
        tensor, (9, 13), mode="bilinear", antialias=antialias
    )

    result = Resize((9, 13), antialias=antialias)(image)

    assert result.dtype == dtype
    np.testing.assert_allclose(result, expected[0].permute(1, 2, 0), atol=1.1)


def test_a_sliver_is_not_blown_up_without_bound():
    with pytest.raises(ValueError, match="above the limit"):
        Resize(224)(np.zeros((1, 60_000), np.uint8))


def test_a_centre_crop_cuts_what_is_larger_and_pads_what_is_smaller():
    image = np.arange(1, 11).reshape(2, 5)
    assert CenterCrop((4, 3))(image).tolist() == [[0, 0, 0], [2, 3, 4], [7, 8, 9], [0, 0, 0]]
    assert not np.shares_memory(CenterCrop(2)(image), image)


def windows(crop, height, width, count):
    """The first and last rows and columns of crops, read from an image of its own coordinates."""
    coordinates = np.dstack(np.indices((height, width), np.float32))
    rng = np.random.default_rng(0)
    crops = [crop(coordinates, rng=rng).round() for _ in range(count)]
    return np.array([[*each[0, 0], *each[-1, -1]] for each in crops]).T


def test_random_windows_span_their_scale_and_ratio_and_reach_every_edge():
    crop = RandomResizedCrop(120, scale=(0.1, 0.3), ratio=(1, 2))
    top, left, bottom, right = windows(crop, 100, 120, 400)
    heights, widths = bottom - top + 1, right - left + 1
    areas, ratios = heights * widths / (100 * 120), widths / heights

    assert [areas.min(), areas.max()] == pytest.approx([0.1, 0.3], abs=0.01)
    assert [ratios.min(), ratios.max()] == pytest.approx([1, 2], abs=0.06)
    assert (top.min(), left.min(), bottom.max(), right.max()) == (0, 0, 99, 119)


def test_where_no_window_fits_the_crop_is_the_middle():
    crop = RandomResizedCrop(20, scale=(0.9, 1), ratio=(1, 2))
    assert windows(crop, 10, 100, 1).ravel().tolist() == [0, 40, 9, 59]


@pytest.mark.parametrize("image", [noise(), noise().astype(np.int64), noise()[..., 0]])
@pytest.mark.parametrize("prob", [0, 0.25, 1])
def test_flips_come_as_often_as_asked(image, prob):
    rng = np.random.default_rng(0)
    results = [RandomHorizontalFlip(prob)(image, rng=rng) for _ in range(400)]
    flipped = sum(np.array_equal(result, image[:, ::-1]) for result in results)

    assert flipped + sum(np.array_equal(result, image) for result in results) == 400
    assert flipped == pytest.approx(400 * prob, abs=30 if prob % 1 else 0)


@pytest.mark.parametrize(("mean", "std"), [([120, 110, 100], (50, 60, 70)), (9, np.arange(1, 4))])
def test_normalize_is_in_the_images_own_units(mean, std):
    expected = (noise() - np.float32(mean)) / np.float32(std)
    np.testing.assert_array_equal(Normalize(mean, std)(noise()), expected, strict=True)


def test_channels_move_first():
    np.testing.assert_array_equal(HWC2CHW()(noise()), np.moveaxis(noise(), 2, 0), strict=True)
    assert HWC2CHW()(noise()[..., 0]).shape == (1, 24, 32)


@pytest.mark.parametrize("transform", ON_PIXELS, ids=repr)
def test_a_transform_leaves_its_input_and_the_global_generator_alone(transform):
    image = noise().astype(np.float32)
    image.flags.writeable = False
    before = pickle.dumps(np.random.get_state())

    result = transform(image)

    assert (result.flags.writeable, result.flags.c_contiguous) == (True, True)
    assert pickle.dumps(np.random.get_state()) == before


@pytest.mark.parametrize("transform", [*ON_PIXELS, Decode(), Decode(max_pixels=9)], ids=repr)
def test_a_transform_survives_pickle_and_its_repr(transform):
    assert pickle.loads(pickle.dumps(transform)) == transform == eval(repr(transform), vars(vision))


@pytest.mark.parametrize(
    ("transform", "shape", "message"),
    [
        (Resize(8), (900,), r"Put Decode\(\) before"),
        (CenterCrop(8), (2, 9, 9, 3), r"before batch\(\)"),
        (RandomHorizontalFlip(), (3, 9, 9), r"HWC2CHW\(\) last"),
        (Normalize([1, 2, 3], 1), (9, 9), "3 channels, but the image has 1"),
    ],
)
def test_steps_in_the_wrong_order_say_so(transform, shape, message):
    with pytest.raises(ValueError, match=message):
        transform(np.zeros(shape, np.uint8))


@pytest.mark.parametrize(
    ("build", "error", "argument"),
    [
        (lambda: Decode(max_pixels=None), TypeError, "max_pixels"),
        (lambda: Resize(0), ValueError, "size"),
        (lambda: Resize(22.4), TypeError, "size"),
        (lambda: Resize(8, antialias="yes"), TypeError, "antialias"),
        (lambda: CenterCrop((3, 8, 8)), ValueError, "size"),
        (lambda: RandomResizedCrop(8, scale=0.5), TypeError, "scale"),
        (lambda: RandomResizedCrop(8, scale=(0.5, 2)), ValueError, "scale"),
        (lambda: RandomResizedCrop(8, ratio=(2, 1)), ValueError, "ratio"),
        (lambda: RandomHorizontalFlip(50), ValueError, "prob"),
        (lambda: Normalize("imagenet", 1), TypeError, "mean"),
        (lambda: Normalize(float("inf"), 1), ValueError, "mean"),
        (lambda: Normalize(0, [1, 0, 1]), ValueError, "std"),
        (lambda: Normalize([1, 2], [1, 2, 3]), ValueError, "std has 3"),
    ],
)
def test_bad_arguments_are_refused_at_once(build, error, argument):
    with pytest.raises(error, match=argument):
        build()


def test_the_libraries_load_on_first_use_and_a_missing_one_names_the_extra():
    script = """
import sys, orchestra, orchestra.dataset.vision as vision
assert not {"PIL", "cv2", "simplejpeg"} & set(sys.modules)
sys.modules["simplejpeg"] = None
vision.Decode()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert done.stderr.decode().rstrip().endswith('pip install ".[vision]"')
