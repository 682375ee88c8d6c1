"""One lowering per operator. Importing a module adds its operators to the table."""

import importlib
import pkgutil

from compiler.lowering.operators.registry import OPERATORS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["OPERATORS"]
