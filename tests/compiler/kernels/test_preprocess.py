"""The compiled preprocessing against OpenCV. Verification hands its results to ONNX Runtime."""

import ctypes
import mmap

import cv2
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto
from PIL import Image

from compiler import compile_model
from sdk import load_model
from sdk.images.preprocess import stage
from sdk.prediction.predictor import prepare_images
from tests.compiler.operators.running import require_target
from tests.compiler.recipes.models import boxes, table, transposed
from tests.support.gpu import require_opencl
from tests.support.graphs import Graph

HEIGHT, WIDTH = 64, 96
SIZES = [(64, 96), (128, 192), (1, 1), (3, 2), (37, 301), (250, 41), (63, 97), (480, 640), (2, 900)]


def detector(recipe, shape, dtype, canvas=(HEIGHT, WIDTH)):
    """Its answer is a fixed, plausible one."""
    cells = boxes(canvas, units="offsets" if recipe == "yolox" else "pixels")
    answer = table(cells, 4) if recipe == "yolox" else transposed(table(cells, 3))
    g = Graph()
    x = g.Cast(g.input(*shape, dtype=dtype, name="images"), to=TensorProto.FLOAT)
    return g.output(g.Add(g.Mul(g.ReduceMean(x, keepdims=0), 1e-9), answer)).model()


def with_opencv(image, recipe):
    """As YOLOX's and Ultralytics' own code does it."""
    scale = min(HEIGHT / image.shape[0], WIDTH / image.shape[1])
    rounding = int if recipe == "yolox" else round
    rows, columns = (max(1, rounding(side * scale)) for side in image.shape[:2])
    top, left = (0, 0) if recipe == "yolox" else ((HEIGHT - rows) // 2, (WIDTH - columns) // 2)
    resized = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_LINEAR)
    margins = top, HEIGHT - rows - top, left, WIDTH - columns - left
    return cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=(114, 114, 114))


@pytest.fixture
def seen_inputs(monkeypatch):
    seen, real = [], onnxruntime.InferenceSession.run

    def run(session, names, feeds, *rest):
        seen.append(feeds["images"].copy())
        return real(session, names, feeds, *rest)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "layout", "dtype", "colours", "to_pixels"),
    [
        ("yolox", "NCHW", np.float32, cv2.COLOR_RGB2BGR, lambda x: x),
        ("yolov8", "NCHW", np.float32, None, lambda x: x * 255),
        ("yolov8", "NHWC", np.float16, None, lambda x: x * 255),
        ("yolov8", "NHWC", np.uint8, None, lambda x: x),
        ("yolov8", "NCHW", np.int8, None, lambda x: x + 128),
        ("yolov8", "NCHW", np.float32, cv2.COLOR_RGB2GRAY, lambda x: x * 255),
    ],
    ids=["BGR", "RGB", "float16", "uint8", "int8", "grey"],
)
@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_every_pixel_is_within_one_level_of_opencvs(
    tmp_path, seen_inputs, target, recipe, layout, dtype, colours, to_pixels
):
    if target == "opencl":
        require_opencl()
    rng = np.random.default_rng(0)
    images = [rng.integers(0, 256, (*size, 3), np.uint8) for size in SIZES]
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png", compress_level=0)
    channels = 1 if colours == cv2.COLOR_RGB2GRAY else 3
    shape = (1, channels, HEIGHT, WIDTH) if layout == "NCHW" else (1, HEIGHT, WIDTH, channels)
    model = detector(recipe, shape, dtype)
    compile_model(model, tmp_path / "m.sight", target, recipe, images=tmp_path, progress=None)

    tensors = np.float64(np.concatenate(seen_inputs))
    seen = np.rint(to_pixels(tensors.transpose(0, 2, 3, 1) if layout == "NCHW" else tensors))
    for image in images:
        expected = with_opencv(image, recipe)
        expected = expected if colours is None else cv2.cvtColor(expected, colours)
        # A compile also verifies inputs of its own, before and after the images.
        difference = min(seen - np.atleast_3d(expected), key=np.linalg.norm)
        # OpenCV interpolates in fixed point, which rounds some pixels the other way.
        assert np.abs(difference).max() <= 1, image.shape
        assert abs(difference.mean()) < 0.2, image.shape


def before_an_unreadable_page(array):
    """Reading past the end of this copy is a segmentation fault."""
    room = -(-array.size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(pages.ctypes.data + room)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    copy = pages[room - array.size : room].reshape(array.shape)
    copy[:] = array
    return copy


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "x86-64-v4"])
def test_pixels_of_three_and_four_bytes_are_resized_as_in_opencv(tmp_path, target):
    require_target(target)
    canvas = 32, 1056  # Two strips wide.
    model = detector("yolov8", (1, *canvas, 3), np.float32, canvas)
    package = compile_model(model, tmp_path / "m.sight", target, "yolov8", progress=None)
    rng = np.random.default_rng(1)
    with load_model(package, threads=2) as loaded:
        executor, how = loaded._executor, loaded._manifest.recipe.preprocess
        for size in [*SIZES, (9, 1), (32, 1045), (20, 2500)]:
            rgbx = rng.integers(0, 256, (*size, 4), np.uint8)
            staged = stage(how, executor.inputs["images"], rgbx)
            _, _, rows, columns, top, left = staged.geometry
            expected = np.full((1, *canvas, 3), 114.0)
            resized = cv2.resize(np.float32(staged.pixels), (columns, rows))
            expected[0, top : top + rows, left : left + columns] = resized
            for pixels in map(before_an_unreadable_page, (staged.pixels, rgbx)):
                feeds = prepare_images(executor, [staged._replace(pixels=pixels)])
                np.testing.assert_allclose(255 * feeds["images"], expected, atol=0.55)
