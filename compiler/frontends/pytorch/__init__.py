"""PyTorch models. PyTorch itself is imported only once one is given."""

from pathlib import Path
from typing import Any

from compiler.frontends.frameworks import framework
from compiler.frontends.imported import Imported, Request


def import_exported(source: Path | Any, request: Request) -> Imported:
    """A .pt2 file, or the ExportedProgram that would be saved as one."""
    with framework("torch", "Reading a torch.export program", request):
        from compiler.frontends.pytorch import program

        if isinstance(source, Path):
            return program.import_file(source, request)
        return program.import_program("model.pt2", source, request)


def import_module(module: Any, request: Request) -> Imported:
    with framework("torch", "Compiling a PyTorch module", request):
        from compiler.frontends.pytorch.module import import_live

        return import_live(module, request)
