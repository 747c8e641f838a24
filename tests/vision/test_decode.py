"""`Decode` on files as people save them, and fused with a crop."""

import io
import struct
import tracemalloc
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from orchestra.dataset.vision import CenterCrop, Decode, RandomResizedCrop, Resize
from tests.vision.pictures import COLOURS, corners, encoded, noise, quadrants

decode = Decode()
KINDS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000"]
RGB = quadrants()
GREY = RGB[..., 0].copy()
GREYS = COLOURS[..., [0, 0, 0]]
DEEP = GREY.astype(np.uint16) * 257
PALETTE = Image.fromarray(RGB).quantize(4)
IN_EVERY_MODE = {
    **{kind: (encoded(RGB, kind), COLOURS) for kind in KINDS},
    "progressive": (encoded(RGB, "JPEG", progressive=True), COLOURS),
    "CMYK JPEG": (encoded(RGB, "JPEG", mode="CMYK"), COLOURS),
    "CMYK with black": (
        encoded(Image.new("CMYK", (8, 8), (255, 0, 0, 128)), "JPEG"),
        np.broadcast_to([0, 127, 127], (2, 2, 3)),
    ),
    "CMYK TIFF": (encoded(RGB, "TIFF", mode="CMYK"), COLOURS),
    "RGBA": (encoded(RGB, mode="RGBA"), COLOURS),
    "palette": (encoded(PALETTE), COLOURS),
    "palette with alpha": (encoded(PALETTE, transparency=b"\x10\x80\xff\xff"), COLOURS),
    "16-bit RGB": (cv2.imencode(".png", RGB[..., ::-1] * np.uint16(257))[1].tobytes(), COLOURS),
    "grey JPEG": (encoded(GREY, "JPEG"), GREYS),
    "grey PNG": (encoded(GREY), GREYS),
    "LA": (encoded(GREY, mode="LA"), GREYS),
    "1-bit": (encoded(GREY > 100), (GREYS > 100) * 255),
    "16-bit PNG": (encoded(DEEP), GREYS),
    "16-bit big-endian TIFF": (encoded(DEEP.astype(">u2"), "TIFF"), GREYS),
    "16-bit PGM": (b"P5 48 32 65535\n" + DEEP.astype(">u2").tobytes(), GREYS),
}


@pytest.mark.parametrize("name", IN_EVERY_MODE)
def test_every_mode_becomes_writable_rgb_in_the_right_colours(name):
    data, colours = IN_EVERY_MODE[name]
    image = decode(np.frombuffer(data, np.uint8))

    assert (image.dtype, image.flags.writeable, image.flags.c_contiguous) == (np.uint8, True, True)
    np.testing.assert_allclose(corners(image).astype(int), colours, atol=5)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_stand_upright(kind, orientation):
    data = encoded(quadrants(20, 40), kind, orientation=orientation)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))

    assert decode(data).shape == ((40, 20, 3) if orientation > 4 else (20, 40, 3))
    np.testing.assert_allclose(decode(data).astype(int), np.asarray(expected), atol=2)


def test_orientation_is_read_in_either_byte_order_and_after_other_tags():
    entries = struct.pack("<HHIIHHII", 0x0100, 4, 1, 48, 0x0112, 3, 1, 6)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries
    assert decode(encoded(RGB, "JPEG", exif=exif)).shape == (48, 32, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    "exif",
    [
        b"nonsense",
        b"MM\0*\xff\xff\xff\xff",
        b"MM\0*\0\0\0\x08\xff\xff\x01\x12\0\x03",
        b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x63\0\0",
        b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x02\0\0\0\x04six\0",
    ],
    ids=["no header", "far offset", "cut", "value 99", "text"],
)
def test_a_damaged_tag_leaves_the_image_as_stored(kind, exif):
    damaged = encoded(RGB, kind, exif=b"Exif\0\0" + exif)
    np.testing.assert_array_equal(decode(damaged), decode(encoded(RGB, kind)))


def test_stray_bytes_in_a_jpeg_are_harmless():
    clean = encoded(noise(), "JPEG", orientation=6)
    padded = clean[:-2] + bytes(50) + clean[-2:] + b"a camera's trailer"
    np.testing.assert_allclose(decode(padded).astype(int), decode(clean), atol=2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [0.5, 0.9])
def test_a_cut_file_is_refused(kind, kept):
    data = encoded(noise(64, 64), kind)
    with pytest.raises(ValueError, match=f"{kind} image is cut short or damaged"):
        decode(data[: int(len(data) * kept)])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"<html>404</html>", "not an image .* starts with b'<html>404"),
        (encoded(RGB, "EPS"), "not an image"),
        (encoded(noise(64, 64), "JPEG")[:1500] + b"\xff\xd9", "cut short"),
        (encoded(GREY.astype(np.float32), "TIFF"), "no fixed range"),
    ],
    ids=["empty", "html", "eps", "cut and closed", "float"],
)
def test_what_cannot_be_decoded_says_why(data, message):
    with pytest.raises(ValueError, match=message):
        decode(np.frombuffer(data, np.uint8))


def claiming_to_be_huge(kind):
    data = bytearray(encoded(RGB, kind))
    if kind == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 20_000, 30_000)
    elif kind == "BMP":
        struct.pack_into("<II", data, 18, 30_000, 20_000)
    else:
        struct.pack_into(">II", data, 16, 30_000, 20_000)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    return data


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_too_many_pixels_are_refused_from_the_header(kind):
    data = claiming_to_be_huge(kind)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"30000 x 20000 pixels, above .* 268,435,456"):
            decode(data)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_the_pixel_limit_is_ours_to_set_and_not_pillows(kind, monkeypatch):
    data = encoded(RGB, kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)

    assert Decode(max_pixels=32 * 48)(data).shape == (32, 48, 3)
    with pytest.raises(ValueError, match="max_pixels=1536"):
        Decode(max_pixels=32 * 48 - 1)(data)


def test_bytes_that_became_a_scalar_array_keep_their_last_zeros():
    data = encoded(np.zeros((4, 4, 3), np.uint8), "BMP")
    assert decode(np.asarray(data)).shape == decode(np.asarray(data, object)).shape == (4, 4, 3)


def test_decoding_twice_is_an_error():
    with pytest.raises(TypeError, match="decoded already"):
        decode(RGB)


@st.composite
def files(draw):
    pixels = noise(draw(st.integers(1, 40)), draw(st.integers(1, 40)), draw(st.integers(0, 9)))
    kind, mode = draw(
        st.sampled_from(
            [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
            + [("PNG", mode) for mode in ("RGB", "RGBA", "P", "1", "I;16")]
            + [("TIFF", "CMYK"), ("WEBP", "RGB")]
        )
    )
    if mode == "I;16":
        pixels = pixels[..., 0] * np.uint16(251)
    return encoded(pixels, kind, mode=mode, orientation=draw(st.integers(1, 8)))


SIZES = st.tuples(st.integers(1, 45), st.integers(1, 45))


@given(data=files(), size=SIZES)
def test_fusing_a_centre_crop_changes_nothing(data, size):
    crop = CenterCrop(size)
    np.testing.assert_array_equal(decode.fused_with(crop)(data), crop(decode(data)), strict=True)


@given(data=files(), size=SIZES, antialias=st.booleans(), seed=st.integers(0, 2**32))
def test_fusing_a_random_crop_changes_neither_pixels_nor_draws(data, size, antialias, seed):
    crop = RandomResizedCrop(size, antialias=antialias)
    together, in_turn = np.random.default_rng(seed), np.random.default_rng(seed)

    fused = decode.fused_with(crop)(data, rng=together)

    np.testing.assert_array_equal(fused, crop(decode(data), rng=in_turn), strict=True)
    assert together.bit_generator.state == in_turn.bit_generator.state


def test_only_crops_are_fused():
    assert decode.fused_with(Resize(8)) is None
