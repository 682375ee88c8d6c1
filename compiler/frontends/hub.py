"""Models on the Hugging Face Hub, and folders laid out as they are."""

import importlib.util
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from compiler.errors import CompileError
from compiler.frontends import hub_configs
from compiler.frontends.frameworks import framework
from compiler.frontends.hub_configs import CONFIG, PROCESSOR
from compiler.frontends.imported import Imported, Request
from compiler.frontends.inputs import list_names
from compiler.frontends.readers import read_path
from sdk.extras import missing_extra

if TYPE_CHECKING:
    from compiler.frontends.hub_repository import Repository

_USUAL_ONNX = ("model.onnx", "onnx/model.onnx")
_SAFETENSORS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_PICKLES = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")


def import_hub(address: str, request: Request) -> Imported:
    with framework("hub", "Reading a model from the Hub", request):
        from compiler.frontends.hub_repository import Repository

        repository = Repository(address, request)
        file = _choose_file(repository)
        if file is None:
            return _import_transformers(
                repository.name, repository.files, repository.fetch, request
            )
        return _import_file(repository, file, request)


def import_folder(folder: Path, request: Request) -> Imported:
    """A folder with a config.json, as `save_pretrained` or an ONNX exporter writes it."""
    graph = next((folder / file for file in _USUAL_ONNX if (folder / file).is_file()), None)
    if graph is not None:
        request.say(f"Using {graph.relative_to(folder).as_posix()!r}.")
        return _with_configs(read_path(graph, request), graph.parent, folder)
    files = sorted(path.name for path in folder.iterdir())
    return _import_transformers(folder.resolve().name, files, folder.joinpath, request)


def _with_configs(imported: Imported, *folders: Path) -> Imported:
    """Adds labels and preprocessing from config files. The model's own metadata comes first."""
    own = {entry.key for entry in imported.proto.metadata_props}
    added = {k: v for k, v in hub_configs.config_metadata(*folders).items() if k not in own}
    return replace(imported, metadata={**added, **imported.metadata})


def _choose_file(repository: "Repository") -> str | None:
    """None stands for the transformers model."""
    name, files = repository.name, repository.files
    graphs = sorted(file for file in files if file.endswith(".onnx"))
    if repository.path is not None:
        if repository.path not in files:
            known = f"its ONNX files are {list_names(graphs)}" if graphs else "check the path"
            raise CompileError(f"The repository {name} has no file {repository.path!r}: {known}.")
        return repository.path
    if usual := [file for file in _USUAL_ONNX if file in graphs]:
        return usual[0]
    if CONFIG in files and any(map(_SAFETENSORS.fullmatch, files)):
        return None
    if len(graphs) > 1:
        raise CompileError(
            f"The repository {name} has several ONNX files ({list_names(graphs)}): name one, as "
            f"in {f'hf://{name}/{graphs[0]}'!r}."
        )
    return graphs[0] if graphs else None


def _import_file(repository: "Repository", file: str, request: Request) -> Imported:
    request.say(f"Using {file!r} of {repository.name}.")
    path, folder = repository.fetch(file), posixpath.dirname(file)
    imported = read_path(path, request)
    needed = [posixpath.join(folder, name) for name in _external_files(imported.proto.graph)]
    needed += [posixpath.join(place, n) for place in (folder, "") for n in (CONFIG, PROCESSOR)]
    for name in set(map(posixpath.normpath, needed)).intersection(repository.files):
        repository.fetch(name)
    imported = replace(imported, name=f"{repository.name}/{file}")
    return _with_configs(imported, path.parent, path.parents[file.count("/")])


def _external_files(graph: onnx.GraphProto) -> Iterator[str]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        yield from (entry.value for entry in tensor.external_data if entry.key == "location")
    for attribute in attributes:
        if attribute.HasField("g"):
            yield from _external_files(attribute.g)


def _import_transformers(
    name: str, files: Sequence[str], fetch: Callable[[str], Path], request: Request
) -> Imported:
    """Whatever can be refused is refused before the weights are downloaded."""
    if CONFIG not in files:
        raise CompileError(
            f"{name!r} holds neither an ONNX file nor a transformers model's {CONFIG}: name the "
            f"file to compile, as in hf://{name}/model.tflite."
        )
    config_path = fetch(CONFIG)
    config = hub_configs.read_config(config_path)
    task = _require_task(name, config)
    weights = _weight_files(name, files, request)
    purpose = "Compiling a transformers model"
    if importlib.util.find_spec("transformers") is None:
        raise CompileError(missing_extra(purpose, "hub"))
    with framework("hub", purpose, request), framework("torch", purpose, request):
        from compiler.frontends.pytorch.pretrained import import_pretrained

        extras = [PROCESSOR, "model.safetensors.index.json"]
        for file in files:
            if file in extras or (request.trust_code and file.endswith(".py")):
                fetch(file)
        metadata = hub_configs.config_metadata(config_path.parent)
        return import_pretrained(name, list(map(fetch, weights)), config, task, metadata, request)


def _require_task(name: str, config: dict[str, Any]) -> hub_configs.Task:
    task = hub_configs.find_task(config)
    if task is None:
        kind = next(iter(hub_configs.architectures(config)), config.get("model_type"))
        raise CompileError(
            f"{name!r} is not a vision model for classification, object detection or semantic "
            f"segmentation (its architecture is {kind!r}): to compile its tensors anyway, export "
            "it to ONNX or pass the loaded module to compile_model."
        )
    if config.get("quantization_config"):
        raise CompileError(
            f"{name!r} has quantized weights: use the float model that it came from."
        )
    return task


def _weight_files(name: str, files: Sequence[str], request: Request) -> list[str]:
    if safe := sorted(filter(_SAFETENSORS.fullmatch, files)):
        return ["model.safetensors"] if "model.safetensors" in safe else safe
    pickles = sorted(filter(_PICKLES.fullmatch, files))
    if not pickles:
        raise CompileError(f"{name!r} has no weights (model.safetensors): add or download them.")
    if not request.trust_code:
        raise CompileError(
            f"{name!r} has its weights only as a pickle, which could run code: use a revision with "
            "model.safetensors, or pass --trust-code."
        )
    return pickles
