"""Keras files and live models, against Keras."""

import json
import zipfile

import numpy as np
import pytest

from compiler.errors import CompileError
from compiler.frontends import load_source


def randomised(model, seed=0):
    """Batch-norm statistics away from 0 and 1, and kernels that keep the signal's size."""
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        shape, name = tuple(weight.shape), weight.name
        if len(shape) > 1:
            weight.assign(rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape))
        else:
            is_scale = "gamma" in name or "variance" in name
            weight.assign(rng.uniform(0.7, 1.4, shape) if is_scale else rng.normal(0, 0.1, shape))
    return model


def classifier(keras, *first, name="net"):
    layers = keras.layers
    steps = [
        *(keras.Input((8, 8, 3), name="pixels"), *first),
        *(layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.5)),
        *(layers.Flatten(), layers.Dense(5, activation="softmax", name="probs")),
    ]
    return randomised(keras.Sequential(steps, name=name))


@pytest.mark.parametrize("form", ["net.keras", "net.h5", "exported", "live"])
def test_every_form_of_a_model_matches_keras(keras, tmp_path, compiled, pictures, form):
    source = model = classifier(keras)
    if form != "live":
        (model.export if form == "exported" else model.save)(str(tmp_path / form))
        source = (tmp_path / form).rename(tmp_path / "download")
    answers = compiled(source).run({"pixels": pictures})
    name = "output_0" if form == "exported" else "probs"
    np.testing.assert_allclose(answers[name], model(pictures), atol=1e-5)


def test_dictionaries_of_inputs_and_outputs_keep_their_keys(keras, compiled, pictures):
    right, left = keras.Input((8, 8, 3), name="right"), keras.Input((8, 8, 3), name="left")
    model = keras.Model({"right": right, "left": left}, {"z": left - right, "a": left * 2})
    answers = compiled(model).run({"left": pictures, "right": 3 * pictures})
    np.testing.assert_allclose([answers["z"], answers["a"]], [-2 * pictures, 2 * pictures], 1e-5)


def test_a_subclassed_model_needs_to_have_been_called(keras, pictures):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    model = Net()
    with pytest.raises(CompileError, match="does not know its inputs"):
        load_source(model)
    expected = model(pictures[:1])
    answers = load_source(model).run_reference({"input": pictures})
    np.testing.assert_allclose(answers["output"][:1], expected, atol=1e-6)


def test_a_keras_2_file_means_what_it_meant_to_keras_2(keras_2, tmp_path, compiled, pictures):
    layers = keras_2.layers
    inner = keras_2.Sequential(
        [
            layers.DepthwiseConv2D(3, input_shape=(6, 6, 4), name="depth/conv"),
            layers.SeparableConv2D(4, 3, padding="same", activation="hard_sigmoid"),
        ]
    )
    middle = keras_2.Input((4, 4, 4))
    block = keras_2.Model(middle, layers.LeakyReLU(0.1)(layers.Conv2DTranspose(2, 2, 2)(middle)))
    x = keras_2.Input((8, 8, 3), name="pixels")
    y = layers.BatchNormalization(name="conv1/bn")(layers.Conv2D(4, 3, name="conv1/conv")(x))
    y = layers.Flatten()(layers.SpatialDropout2D(0.5)(block(inner(y))))
    model = randomised(keras_2.Model(x, layers.Dense(5, name="scores")(y)))
    model.save(tmp_path / "old.h5")
    answers = compiled(tmp_path / "old.h5").run({"pixels": pictures})
    np.testing.assert_allclose(answers["scores"], model(pictures), atol=1e-5)
    live = load_source(model).run_reference({"pixels": pictures})
    np.testing.assert_allclose(live["scores"], model(pictures), atol=1e-6)

    # Teachable Machine's form: a Sequential model of others, one of them functional.
    head = keras_2.Sequential([layers.Dense(2, input_shape=(5,))])
    for stacked in (keras_2.Sequential([model, head]), keras_2.Model(x, model(x))):
        stacked.save(tmp_path / "stacked.h5")
        source = load_source(tmp_path / "stacked.h5")
        (answer,) = source.run_reference({source.model.graph.inputs[0].name: pictures}).values()
        np.testing.assert_allclose(answer, stacked(pictures), atol=1e-5)

    keras_2.Model(x, x + 1).save(tmp_path / "operators.h5")
    with pytest.raises(CompileError, match=r"only Keras 2 can load.*SavedModel"):
        load_source(tmp_path / "operators.h5")


@pytest.mark.parametrize("name", ["net.keras", "net.h5"])
def test_a_lambda_layer_needs_trust(keras, tmp_path, pictures, name):
    model = classifier(keras, keras.layers.Lambda(lambda x: x * 2, name="twice"))
    model.save(tmp_path / name)
    with pytest.raises(CompileError, match=r"the Lambda layer 'twice'.*--trust-code"):
        load_source(tmp_path / name)
    answers = load_source(tmp_path / name, trust_code=True).run_reference({"pixels": pictures})
    np.testing.assert_allclose(answers["probs"], model(pictures), atol=1e-6)


def test_a_file_cannot_name_a_module_to_import_or_another_file_to_read(keras, tmp_path):
    import h5py

    with zipfile.ZipFile(tmp_path / "net.keras", "w") as archive:
        archive.writestr("config.json", json.dumps({"module": "mine", "class_name": "Net"}))
        archive.writestr("metadata.json", "{}")
        archive.writestr("model.weights.npz", "")
    with pytest.raises(CompileError, match="'Net' of the module 'mine'"):
        load_source(tmp_path / "net.keras")
    classifier(keras).save(tmp_path / "net.h5")
    with h5py.File(tmp_path / "net.h5", "r+") as file:
        file["model_weights/more"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    with pytest.raises(CompileError, match="lies in another file"):
        load_source(tmp_path / "net.h5")


def test_weights_alone_and_a_cut_off_file_are_explained(keras, tmp_path):
    path = tmp_path / "net.weights.h5"
    classifier(keras).save_weights(path)
    with pytest.raises(CompileError, match=r"weights but no architecture.*load_weights"):
        load_source(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(CompileError, match=r"Keras cannot load.*truncated"):
        load_source(path)


@pytest.mark.parametrize(
    ("name", "rescales", "expected"),
    [
        ("resnet50", False, "imagenet-caffe"),
        ("resnet50v2", False, "imagenet-minus-1-to-1"),
        ("mobilenetv2_1.00_224", False, "imagenet-minus-1-to-1"),
        ("mobilenetv2_1.00_224", True, "imagenet-0-to-255"),
        ("densenet121", False, "imagenet"),
        ("mine", False, "imagenet-0-to-1"),
    ],
)
def test_an_application_inside_a_model_gives_the_normalisation(keras, name, rescales, expected):
    from compiler.frontends.tensorflow.families import keras_metadata

    base = classifier(keras, name=name)
    first = [keras.layers.Rescaling(1 / 255)] if rescales else []
    model = keras.Sequential([keras.Input((8, 8, 3)), *first, base])
    assert keras_metadata(model)["normalisation"] == expected


@pytest.mark.full
def test_inception_v3_matches_keras(keras, tmp_path, compiled):
    model = randomised(keras.applications.InceptionV3(weights=None))
    model.save(tmp_path / "inception.keras")
    package = compiled(tmp_path / "inception.keras", recipe="auto")
    batch = np.random.default_rng(1).uniform(-1, 1, (3, 299, 299, 3)).astype(np.float32)
    batch *= np.float32([1, 0.5, 0.1]).reshape(3, 1, 1, 1)
    expected = np.asarray(model(batch))
    # Neither saturated nor blind to the picture, or the comparison would show little.
    assert expected.max() < 0.99 and np.abs(expected[0] - expected[2]).max() > 1e-3
    for count in (1, 3):
        (answers,) = package.run({model.layers[0].name: batch[:count]}).values()
        np.testing.assert_allclose(answers, expected[:count], rtol=1e-3, atol=1e-7)
    report = "\n".join(compiled.said)
    assert "Recipe imagenet-minus-1-to-1" in report and "application inception_v3" in report
