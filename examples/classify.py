"""Compiles a pretrained ResNet and classifies a photo.

python -m examples.classify [PHOTO] [--model resnet50]
"""

import argparse
import sys
from pathlib import Path

from compiler import compile_model
from examples.export_resnet import REPOSITORIES, export_resnet
from sdk import SightpackError, load_model

# "Chelsea the cat" by Stefan van der Walt, CC0.
CAT = Path(__file__).with_name("cat.jpg")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compile a ResNet and classify a photo.")
    parser.add_argument("photo", nargs="?", type=Path, default=CAT)
    parser.add_argument("--model", choices=REPOSITORIES, default="resnet18")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="where files are kept")
    arguments = parser.parse_args()
    source = arguments.folder / f"{arguments.model}.onnx"
    package = source.with_suffix(".sight")

    print(f"Writing {REPOSITORIES[arguments.model]} from huggingface.co as {source}", flush=True)
    export_resnet(arguments.model, source)
    print(f"Compiling it into {package}", flush=True)
    compile_model(source, package)
    with load_model(package) as model:
        print(model.predict(arguments.photo))


if __name__ == "__main__":
    try:
        main()
    except SightpackError as error:
        sys.exit(f"error: {error}")
