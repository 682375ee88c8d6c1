"""Choosing the layers that stay in float."""

import math

import pytest

from compiler.quantize import accuracy


def kept(monkeypatch, *layers):
    """The numbers of the layers that are chosen. Each is its noise and its work."""
    monkeypatch.setattr(accuracy, "work_of", lambda number: layers[number][1])
    numbers = list(range(len(layers)))
    return accuracy.layers_to_keep_in_float(
        numbers,
        lambda number: layers[number][0],
        lambda in_float: math.hypot(*(layers[n][0] for n in numbers if n not in in_float)),
    )


@pytest.mark.parametrize("count", [0, 1, 2, 3, 5, 8, 9])
def test_the_fewest_layers_are_kept_that_meet_the_limit(monkeypatch, count):
    assert kept(monkeypatch, *[(0.07, 1)] * (count + 2)) == list(range(count))


def test_every_layer_is_kept_if_each_is_ruined(monkeypatch):
    assert kept(monkeypatch, (1, 1), (math.inf, 1), (1, 1)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("noise", "work", "expected"),
    [(0.05, 1, [0]), (0.05, 100, []), (0.02, 1, [])],
    ids=["cheap", "costly", "negligible"],
)
def test_within_the_limit_a_noisy_layer_is_kept_if_it_is_cheap(monkeypatch, noise, work, expected):
    assert kept(monkeypatch, (noise, work), *[(noise / 2, 100)] * 8) == expected
