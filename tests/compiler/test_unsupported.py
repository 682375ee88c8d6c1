"""What cannot be compiled is all named at once, by `compile` and by `inspect`."""

import json

import pytest

from compiler import UnsupportedOperatorError, compile_model
from tests.support.graphs import Graph


def model_with_obstacles():
    g = Graph()
    x = g.Relu(g.input(4, 1, 3), name="fine")
    recurrent = g.LSTM(x, g.weights(1, 8, 3), g.weights(1, 8, 2), hidden_size=2, name="memory")
    first = g.Warp(x, domain="acme", name="warp_a")
    second = g.Warp(g.Neg(first, name="between"), domain="acme", name="warp_b")
    return g.output(recurrent, g.Blur(second, domain="acme", name="blur"))


def problems_of(g, folder):
    with pytest.raises(UnsupportedOperatorError) as raised:
        compile_model(g.model(), folder / "model.sight", progress=None)
    assert not list(folder.iterdir())
    return raised.value.problems


def test_every_operator_is_listed_once_with_its_nodes(tmp_path):
    assert sorted(problems_of(model_with_obstacles(), tmp_path)) == [
        "LSTM: node 'memory'",
        "acme.Blur: node 'blur'",
        "acme.Warp: nodes 'warp_a', 'warp_b'",
    ]


def test_a_familiar_name_in_another_domain_is_not_taken_for_the_standard_operator(tmp_path):
    g = Graph()
    g.output(g.Relu(g.input(4), domain="acme", name="theirs"))
    assert problems_of(g, tmp_path) == ["acme.Relu: node 'theirs'"]


def test_a_long_list_of_nodes_is_cut_short_and_names_cannot_steer_the_terminal(tmp_path):
    g = Graph()
    x = g.input(4)
    g.output(*(g.Warp(x, domain="acme", name=f"\x1b[2J{i}", turns=i) for i in range(30)))
    (problem,) = problems_of(g, tmp_path)
    assert problem.endswith("and 22 more")
    assert "\x1b" not in problem


def test_the_advice_to_cut_the_graph_works(command, tmp_path):
    compile_it = ["compile", model_with_obstacles().save(tmp_path / "m.onnx"), "-o", tmp_path / "m"]
    done = command(*compile_it)
    assert (done.status, done.err.count("error:")) == (1, 1)
    assert all(text in done.err for text in ("'memory'", "'warp_b'", "'blur'", "--output TENSOR"))
    assert command(*compile_it, "--output", "fine").status == 0


def test_inspect_lists_what_compile_would_refuse(command, tmp_path):
    g = model_with_obstacles()
    expected = problems_of(g, tmp_path)
    done = command("inspect", g.save(tmp_path / "m.onnx"), "--json")
    assert (done.status, json.loads(done.out)["unsupported"]) == (0, expected)
