"""Front ends: from a model file to one graph form, and to the source's own answers."""

from compiler.frontends.source import Source, load_source

__all__ = ["Source", "load_source"]
