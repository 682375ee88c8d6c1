"""The script that compiles exported regions in AMD's container. No user's text goes into it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping

ENVIRONMENT = "vitis-ai-pytorch"
IMAGES = {
    "2.5": "xilinx/vitis-ai-cpu:2.5.0",
    "3.0": "xilinx/vitis-ai-pytorch-cpu:ubuntu2004-3.0.0.106",
}
_HEAD = "#!/bin/sh\n# Written by `sightpack dpu export`, which replaces it unless it is edited.\n"
# All stock DPUs have this feature from release 3.0 on, and none before.
_FEATURE_OF_RELEASE_3 = 1 << 30

_BODY = r"""# Compiles quantized/*.xmodel into compiled/, and skips the regions that are done.
# Run it in AMD's Vitis AI container, in the release of the board's runtime.
set -eu

fail() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# All names below are relative, so that of this folder never reaches the compiler.
case $0 in */*) CDPATH='' cd -P -- "${0%/*}/" ;; esac

work=
trap '[ -z "$work" ] || rm -rf -- "$work"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM HUP

require_intact() {
    [ -f "$1" ] || fail "$1 is missing. Copy the whole folder that 'sightpack dpu export' wrote."
    [ "$(sha256sum <"$1" | cut -c 1-64)" = "$2" ] ||
        fail "$1 is not as it was exported. Move it away, and run 'sightpack dpu export' again."
}

compile() {
    name=$1
    if [ -s "compiled/$name.xmodel" ]; then
        echo "$name: done earlier"
        return
    fi
    command -v vai_c_xir >/dev/null 2>&1 || fail "vai_c_xir is not on PATH. Run this script in" \
        "AMD's container ($image), after 'conda activate $environment'."
    require_intact arch.json "$arch_sha256"
    require_intact "quantized/$name.xmodel" "$2"
    { mkdir -p compiled && work=$(mktemp -d compiled/.work-XXXXXX); } ||
        fail "This user cannot write in the folder 'compiled'. Change its permissions."
    echo "$name: compiling"
    log=compiled/$name.log
    # The compiler writes md5sum.txt last. The result gets its name only after that.
    if vai_c_xir -x "quantized/$name.xmodel" -a arch.json -o "$work" -n "$name" \
        </dev/null >"$log" 2>&1 && [ -s "$work/$name.xmodel" ] && [ -f "$work/md5sum.txt" ]; then
        mv -f -- "$work/$name.xmodel" "compiled/$name.xmodel"
        rm -rf -- "$work"
        work=
    else
        tail -n 15 "$log" >&2
        fail "vai_c_xir did not compile $name; its log is $log. Run this script again to go on."
    fi
}
"""
_END = """echo "Every region is compiled. Where Sightpack is, run: sightpack dpu attach PACKAGE DIR"
"""


def release_of(fingerprint: str) -> str:
    """Return the release of Vitis AI that a fingerprint points to."""
    return "3.0" if int(fingerprint, 16) & _FEATURE_OF_RELEASE_3 else "2.5"


def script(fingerprint: str, arch_sha256: str, sha256_by_name: Mapping[str, str]) -> bytes:
    """Return the script for the quantized files of the given names and checksums."""
    image = IMAGES[release_of(fingerprint)]
    settings = f"image={image}\nenvironment={ENVIRONMENT}\narch_sha256={arch_sha256}\n"
    steps = "".join(f"compile {name} {digest}\n" for name, digest in sha256_by_name.items())
    return _sealed(f"{_HEAD}{_BODY}\n{settings}\n{steps}{_END}".encode())


def checksums_in(content: bytes) -> set[str] | None:
    """Return those of the files that were exported with this script; None if it was edited."""
    if content != _sealed(content[: -len(_sealed(b""))]):
        return None
    return set(re.findall(r"\b[0-9a-f]{64}\b", content.decode(errors="replace")))


def _sealed(content: bytes) -> bytes:
    return content + f"# SHA-256 of the above: {hashlib.sha256(content).hexdigest()}\n".encode()
