"""The source frameworks, which are optional, slow to import and talkative."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from compiler.errors import CompileError, summarize
from compiler.extras import is_installed
from compiler.frontends.imported import Request
from compiler.quiet import hushed
from sdk.extras import missing_extra

_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}


@contextmanager
def framework(extra: str, purpose: str, request: Request) -> Iterator[None]:
    """Import and use an extra's libraries in this block. `purpose` is as "Reading a Keras model".

    What they print is hidden unless the request is verbose; `request.say` is still heard.
    """
    if not is_installed(extra):
        raise CompileError(missing_extra(purpose, extra))
    for variable, value in _NO_TELEMETRY.items():
        os.environ.setdefault(variable, value)
    try:
        with hushed(unless=request.verbose):
            yield
    except ImportError as error:
        raise CompileError(f"{missing_extra(purpose, extra)} ({summarize(error)})") from error
