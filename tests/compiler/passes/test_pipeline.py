from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from compiler.errors import CompileError
from compiler.frontends import load_source
from compiler.passes import CORE, FOLDED, REWRITTEN, pipeline, simplify
from tests.compiler.operators.cases import CASES, random_graph
from tests.compiler.passes.checks import operators, simplified, simplified_model, simplify_only
from tests.support.graphs import Graph

CLASSIC_NETWORKS = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
# Once simplified, these have operators of our own, or types that ONNX Runtime has no kernel for.
ONLY_RUN_COMPILED = """nonzero unique suppression run_time_sizes triangles one_hot center_crop_pad
    affine_grid max_unpool col2im deform_conv integer_convolution""".split()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in CASES if kind not in ONLY_RUN_COMPILED])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2, 3))])
def test_random_graphs_reach_the_core_and_keep_their_answers(kind, seed):
    simplified(random_graph(kind, seed, results=25))


def test_random_graphs_cover_every_operator_that_is_promised():
    drawn = {node.op_type for kind in CASES for node in random_graph(kind, 0, 60).nodes}
    tested_by_name = {"Upsample", "ConstantOfShape", "CumProd"}
    tested_by_name |= {"Expm1", "Log1p", "GeGLU", "SwiGLU", "Scatter"}  # in ONNX's node tests
    tested_by_name |= {"LSTM", "GRU", "RNN"}
    # These are in test_onnxruntime_operators.py.
    tested_by_name |= {name for name in REWRITTEN if not onnx.defs.has(name)}
    dynamic = {"If", "Loop", "Compress", "NonMaxSuppression", "NonZero", "Range", "Unique"}
    dynamic |= {name for name in REWRITTEN if name.startswith(("Scan", "Opt")) or "Seq" in name}
    assert (CORE | REWRITTEN) - drawn <= tested_by_name | dynamic


def test_the_operator_sets_do_not_overlap_and_name_real_operators():
    names = [*CORE, *REWRITTEN, *FOLDED]
    assert len(set(names)) == len(names)
    known = {f"{each.domain}.{each.name}".lstrip(".") for each in get_all_operator_schema()}
    assert all(onnx.defs.has(name) or name in known for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "peak", "convolutions"),
    [
        ("yolox_nano", (1, 3, 416, 416), 255, 117),
        ("yolov8n", (1, 320, 320, 3), 1, 66),
        ("yolo11n-seg", (1, 320, 320, 3), 1, 102),
    ],
)
def test_real_detectors_reach_the_core(corpus, name, shape, peak, convolutions):
    model = onnx.load(corpus / "models" / f"{name}.onnx")
    image = np.random.default_rng(0).uniform(0, peak, shape).astype(np.float32)
    found = operators(simplified_model(model, {model.graph.input[0].name: image}, 1e-4))
    # The count includes one for each upsampled map that a pointwise layer was split at.
    assert found.count("Conv") == convolutions
    assert "Pad" not in found


@pytest.mark.full
@pytest.mark.parametrize("path", CLASSIC_NETWORKS, ids=lambda path: path.stem)
def test_classic_networks_reach_the_core(path):
    source = load_source(path)
    simplify(source.model)
    assert set(operators(source.model.graph)) <= CORE


def test_unknown_operators_and_all_that_follows_them_stay():
    g = Graph()
    x = g.input(1, 2, 4, 4)
    custom = g.op("Mystery", g.Flatten(x), domain="org.example")
    tail = g.Gemm(g.Flatten(g.Transpose(custom)), g.weights(3, 3))
    g.output(g.Softmax(tail))
    assert operators(simplify_only(g)) == [
        *("Reshape", "Mystery", "Transpose", "Flatten", "Gemm", "Softmax")
    ]


def test_outputs_keep_their_names_when_they_are_inputs_constants_or_each_other():
    g = Graph()
    x = g.input(2, 3)
    y = g.Relu(x)
    g.output(g.Identity(x), g.Identity(y), y, g.Relu(x), g.Shape(y), x, g.weights(2))
    assert [value.name for value in simplified(g).outputs] == g.outputs


def test_new_nodes_are_named_after_the_node_they_come_from():
    g = Graph()
    g.output(g.Gemm(g.input(2, 3), g.weights(3, 4), g.weights(4), name="head/fc"))
    assert all(node.name.startswith("head/fc") for node in simplified(g))


def test_new_names_avoid_those_of_the_source():
    g = Graph()
    x = g.input(2, 3)
    for number in range(1, 30):
        x = g.Tanh(x, name=f"fc#{number}")
    g.output(g.Gemm(x, g.weights(3, 3), g.weights(3), name="fc"))
    assert operators(simplified(g))[-2:] == ["MatMul", "Add"]


def test_the_callback_sees_the_model_after_each_phase():
    g = Graph()
    g.output(g.Gemm(g.Identity(g.input(2, 3)), g.weights(3, 4)))
    seen = []
    source = load_source(g.model())
    simplify(source.model, lambda name, model: seen.append((name, operators(model.graph))))
    assert seen == [
        ("resolve", ["Identity", "Gemm"]),
        ("decompose", ["Identity", "MatMul"]),
        ("optimize", ["MatMul"]),
    ]


def test_a_failure_names_the_pass_and_chains_the_cause(monkeypatch):
    def lose_count(model):
        raise KeyError("seven")

    monkeypatch.setattr(pipeline, "PHASES", {"resolve": [lose_count]})
    g = Graph()
    with pytest.raises(CompileError, match=r"lose_count failed.*seven") as caught:
        simplify_only(g.output(g.Relu(g.input(1))))
    assert isinstance(caught.value.__cause__, KeyError)
