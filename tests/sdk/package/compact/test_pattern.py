"""Patterns resemble their tensors, and generate the same bits everywhere."""

import hashlib

import numpy as np
import pytest
from PIL import Image

from sdk.package.compact.pattern import Pattern
from tests import ROOT


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_a_photo_stays_a_photo(axes):
    with Image.open(ROOT / "examples" / "cat.jpg") as image:
        photo = np.float32(image.resize((333, 250))).transpose(axes)[None] / 64 - 2
    pattern = Pattern.resembling(photo, 30_000)
    assert 25_000 < pattern.thumbnail.size <= 30_000
    assert np.corrcoef(pattern.tensor().ravel(), photo.ravel())[0, 1] > 0.97


@pytest.mark.parametrize("dtype", ["float16", "float64", "int8", "int64", "bool"])
@pytest.mark.parametrize("shape", [(30_011,), (2, 1, 77, 131), (5, 6, 7, 8, 9)])
def test_noise_becomes_other_noise_of_the_same_values(shape, dtype):
    noise = np.random.default_rng(0).choice([0, 3, 4, 90], shape).astype(dtype)
    one, other = (Pattern.resembling(noise, 1024, seed).tensor() for seed in (0, 1))
    assert (one.shape, one.dtype, set(one.flat)) == (shape, noise.dtype, set(noise.flat))
    assert one.std(dtype=float) == pytest.approx(noise.std(dtype=float), rel=0.05)
    assert not np.array_equal(one, other)


def test_a_constant_stays_as_it_is():
    mask = np.ones((1, 300, 300), np.int64)
    assert np.array_equal(Pattern.resembling(mask, 1024).tensor(), mask)


def test_the_bits_are_those_that_earlier_packages_were_verified_on():
    thumbnail = (np.arange(60) * 37 % 256).astype(np.uint8).reshape(3, 4, 5)
    tensor = Pattern((3, 29, 31), thumbnail, 2, 1, np.arange(256, dtype=np.uint8)).tensor()
    assert hashlib.sha256(tensor.tobytes()).hexdigest()[:16] == "200b98c18289f64f"
