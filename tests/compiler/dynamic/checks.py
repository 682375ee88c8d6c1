"""One package, run on many inputs, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

from compiler import compile_model
from sdk import InputError, load_model
from tests.support.graphs import mismatches


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> test {text}')


def floats(*shape):
    return np.random.default_rng([1, *shape]).uniform(-2, 2, shape).astype(np.float32)


def compiled(model, folder, **options):
    package = folder / "model.sight"
    compile_model(model, package, recipe="raw", verify=False, progress=None, **options)
    return load_model(package, threads=1)


def by_name(model, arrays):
    pairs = zip(model.graph.input, arrays, strict=True)
    as_numpy = onnx.helper.tensor_dtype_to_np_dtype
    return {v.name: np.array(a, as_numpy(v.type.tensor_type.elem_type)) for v, a in pairs}


def reference_for(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in model.graph.output]
    return lambda feeds: dict(zip(names, session.run(names, feeds), strict=True))


def agree(model, folder, valid, impossible=(), **options):
    """Each case lists the inputs in order. The impossible ones come first, and must do no harm."""
    reference = reference_for(model)
    with compiled(model, folder, **options) as package:
        for case in impossible:
            with pytest.raises(InputError):
                pytest.fail(f"{case} gave {package.run(by_name(model, case))}")
        for case in valid:
            feeds = by_name(model, case)
            wrong = mismatches(model, package.run(feeds), reference(feeds))
            assert not wrong, (wrong, {n: a if a.size < 9 else a.shape for n, a in feeds.items()})
