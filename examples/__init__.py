"""Short programs to run from the repository's root, as `python -m examples.NAME`."""

import os

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
