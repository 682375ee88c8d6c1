"""Measures Sightpack against baselines, ONNX Runtime and OpenVINO: `python -m benchmarks`.

``catalogue`` lists the models, ``subjects`` compiles them, ``baselines`` sets up the other engines
and ``timing`` interleaves the calls. Each `--only` part then has a module that prints its table.
``decoding``, ``tiling``, ``int8_arm`` and ``dpu`` are commands of their own.
"""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Both baselines send usage reports unless these are set before they are imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"  # The same for OpenVINO's quantizer.
