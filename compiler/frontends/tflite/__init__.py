"""TFLite models: converted from their flatbuffer, and verified against LiteRT."""

from compiler.frontends.frameworks import framework
from compiler.frontends.imported import Imported, Request


def import_tflite(name: str, data: bytes, request: Request) -> Imported:
    with framework("tflite", "Reading a TFLite model", request):
        from compiler.frontends.tflite.conversion import convert

    return convert(name, data, request)
