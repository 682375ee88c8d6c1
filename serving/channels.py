"""A client's connection to a server."""

from __future__ import annotations

import json
import os
import re
from typing import Any, Union

import grpc

from sdk.addresses import shown_address
from sdk.errors import InputError
from sdk.text import printable
from serving.credentials import read_file
from serving.errors import ServerError
from serving.vision_messages import SERVICE

# A PEM file, or its bytes.
Pem = Union[str, "os.PathLike[str]", bytes, None]

# A prediction changes nothing, so one that met a stopping server can simply be sent again.
_RETRIES = {
    "maxAttempts": 5,
    "initialBackoff": "0.1s",
    "maxBackoff": "1s",
    "backoffMultiplier": 3,
    "retryableStatusCodes": ["UNAVAILABLE", "CANCELLED"],
}
_SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "methodConfig": [
        {"name": [{"service": SERVICE, "method": "Predict"}], "retryPolicy": _RETRIES}
    ],
}
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.service_config", json.dumps(_SERVICE_CONFIG)),
    ("grpc.per_rpc_retry_buffer_size", 64 << 20),
    # Shorter than the retries take, so the first call to a server that is back gets through.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # Or a forked child's channel would take over its parent's connection.
    ("grpc.use_local_subchannel_pool", 1),
]


def open_channel(address: object, tls: bool, ca: Pem, cert: Pem, key: Pem) -> Any:
    if not isinstance(address, str) or not address or _is_web_address(address):
        shown = shown_address(address) if isinstance(address, str) else address
        raise InputError(
            f"Give the server as 'host:port', such as 'localhost:8001'; "
            f"got {printable(repr(shown))}. For TLS, add tls=True."
        )
    if (cert is None) != (key is None):
        raise InputError("A client certificate needs both cert= and key=.")
    if not tls and ca is None and cert is None:
        return grpc.insecure_channel(address, _OPTIONS)
    pems = _pem(ca, "ca"), _pem(key, "key"), _pem(cert, "cert")
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), _OPTIONS)


def _is_web_address(address: str) -> bool:
    """gRPC has no use for a password or a query in a target, and would print them."""
    if address.startswith(("unix:", "unix-abstract:")):
        return False
    has_more = re.search("[@?=]", address) is not None
    return has_more or address.lower().startswith(("http:", "https:"))


def _pem(given: Pem, purpose: str) -> bytes | None:
    data = given if given is None or isinstance(given, bytes) else read_file(given, f"{purpose}=")
    if data is not None and b"-----BEGIN " not in data:
        raise InputError(f"{purpose}= must be in PEM, which begins with -----BEGIN.")
    return data


def error_from(code: Any, details: str, address: str) -> InputError | ServerError:
    """Bad input raises what it would with a local model."""
    details = printable(details)
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return InputError(details)
    if code == grpc.StatusCode.UNAVAILABLE and "connect" in details.lower():
        details = (
            f"Cannot reach {printable(address)}. Check that `sightpack serve` runs there, and "
            f"that both sides agree on TLS. ({details})"
        )
    return ServerError(code.name, details)
