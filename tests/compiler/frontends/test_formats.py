import gzip
import hashlib
import io
import pickle
import zipfile

import numpy as np
import pytest

from compiler.errors import CompileError
from compiler.frontends import formats, load_source
from compiler.passes import simplify
from tests.support.graphs import Graph


@pytest.fixture
def model():
    g = Graph()
    x = g.Conv(g.input(1, 2, 4, 4), g.weights(2, 2, 1, 1), strides=[1, 1])
    return g.output(g.Reshape(g.Relu(x), [1, -1])).model(task="detect")


def zipped(name, content=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["net.onnx", "net.pb", "net.json", "net", "naïve réseau.ONNX"])
def test_onnx_is_recognised_whatever_the_file_is_called(tmp_path, model, name):
    model.producer_name = "pytorch"
    data = model.SerializeToString()
    (tmp_path / name).write_bytes(data)
    source = load_source(str(tmp_path / name))
    assert (source.name, source.sha256) == (name, hashlib.sha256(data).hexdigest())
    assert source.metadata == {"task": "detect", "producer_name": "pytorch"}


def test_a_model_in_memory_is_accepted_and_left_unchanged(model):
    data = model.SerializeToString()
    source = load_source(model)
    simplify(source.model)
    assert source.sha256 == load_source(data).sha256
    assert model.SerializeToString() == data


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html>", "web page"),
        (b"\x1c\0\0\0TFL3" + bytes(20), "TFLite.*Only ONNX.*tf2onnx"),
        (zipped("archive/data.pkl"), "PyTorch.*Only ONNX.*torch.onnx.export"),
        (pickle.dumps({}, protocol=2), "PyTorch"),
        (b'\x10\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (zipped("metadata.json", '{"keras_version": "3"}'), "Keras"),
        (zipped("net.onnx"), "Unpack"),
        (gzip.compress(b"x", mtime=0), "gzip"),
        (b"\n\x10\n\x01x\x12\x0bPlaceholder", "TensorFlow graph.*Only ONNX"),
        (b"just some words", "not a whole ONNX model"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_another_kind_of_file_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(CompileError, match=f"'net.onnx' .*{message}"):
        load_source(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("name", "message"), [("mtcnn.pb", "TensorFlow graph"), ("yolov8n_int8.tflite", "TFLite")]
)
def test_real_files_of_other_frameworks_are_recognised(corpus, name, message):
    with pytest.raises(CompileError, match=message):
        load_source(corpus / "models" / name)


def test_a_missing_file_a_folder_and_another_object_are_explained(tmp_path):
    with pytest.raises(CompileError, match="does not exist"):
        load_source(tmp_path / "absent.onnx")
    (tmp_path / "inner.onnx").touch()
    with pytest.raises(CompileError, match=r"is a folder.*inner\.onnx"):
        load_source(tmp_path)
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(CompileError, match="SavedModel"):
        load_source(tmp_path)
    with pytest.raises(CompileError, match="Cannot compile a dict"):
        load_source({})


def test_a_file_past_the_formats_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(formats.LARGEST_FILE + 1)
    with pytest.raises(CompileError, match=r"2 GB.*external data"):
        load_source(tmp_path / "huge.onnx")


def test_a_model_cut_off_anywhere_is_called_truncated(model):
    model.ClearField("metadata_props")
    data = model.SerializeToString()
    for length in range(1, len(data)):
        with pytest.raises(CompileError, match="truncated"):
            load_source(data[:length])


def test_a_damaged_model_loads_or_gets_a_one_line_error(model):
    data, rng, refused = model.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.integers(256)
        try:
            simplify(load_source(damaged).model)
        except CompileError as error:
            refused += 1
            assert str(error).isprintable()
    assert refused > 100
