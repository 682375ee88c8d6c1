"""What a server is told on its command line, with the defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sdk.memory import available_bytes
from sdk.pixels import MAX_PIXELS

DEFAULT_METRICS_PORT = 8002
DEFAULT_MEMORY_MB, LEAST_MEMORY_MB = 1024, 16
TOKEN_VARIABLE = "SIGHTPACK_TOKEN"


@dataclass(frozen=True)
class Settings:
    paths: Sequence[Path]
    name: str | None = None
    host: str = "127.0.0.1"
    port: int = 8001

    device: str = "auto"
    threads: int | None = None
    instances: int | None = None
    max_batch: int = 8
    batch_delay_ms: float = 0.0

    # None is half of the free memory, up to DEFAULT_MEMORY_MB.
    max_memory_mb: int | None = None
    stall_seconds: float = 30.0
    max_queue: int = 128
    max_queue_mb: int = 512
    max_message_mb: int = 256
    max_calls: int = 1024
    max_megapixels: int = MAX_PIXELS // 10**6

    poll_seconds: float = 1.0
    drain_seconds: float = 25.0

    metrics: bool = True
    # None is the default port, if that is free.
    metrics_port: int | None = None
    log_requests: bool = False

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    token_file: Path | None = None
    trusted_keys: Sequence[bytes] | None = None
    allow_load: bool = False

    # By the name of a model, the device that it gets in place of `device`.
    model_devices: Mapping[str, str] = field(default_factory=dict)

    def device_of(self, model: str) -> str:
        return self.model_devices.get(model, self.device)

    def memory_bytes(self) -> int:
        """Return the size of the memory budget. By default that depends on what is free now."""
        usual = max(min(available_bytes() >> 21, DEFAULT_MEMORY_MB), LEAST_MEMORY_MB)
        return (self.max_memory_mb or usual) << 20

    @property
    def most_open(self) -> int:
        """How many calls, and how many connections, may be open, idle ones included."""
        return max(4 * self.max_calls, 4096)

    @property
    def message_bytes(self) -> int:
        return self.max_message_mb << 20

    @property
    def queue_bytes(self) -> int:
        return self.max_queue_mb << 20
