"""No command, and no library under it, shows a password."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests import ROOT
from tests.sdk.streaming.videos import moving_square, network_camera

ADDRESS = "HTTP://me:my secret@127.0.0.1/secret.onnx?key=secret"


@pytest.mark.parametrize(
    "line",
    [
        "ADDRESS",
        "check ADDRESS",
        "check PACKAGE ADDRESS",
        "check PACKAGE --threads ADDRESS",
        "check PACKAGE --trusted-key ADDRESS",
        "inspect ADDRESS",
        "compile ADDRESS",
        "eval PACKAGE --images ADDRESS --coco ADDRESS",
        "bench PACKAGE --image ADDRESS",
        "keygen ADDRESS",
        "dpu export PACKAGE -o ADDRESS",
        "bundle PACKAGE -o ADDRESS",
        "run PACKAGE ADDRESS --json",
        "run PACKAGE a.jpg -o ADDRESS",
        "run PACKAGE a.jpg --draw ADDRESS",
    ],
)
def test_an_address_in_place_of_a_path(command, detector_package, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    values = {"ADDRESS": ADDRESS, "PACKAGE": detector_package}
    done = command(*(values.get(word, word) for word in line.split()))
    assert (done.status > 0, list(tmp_path.iterdir())) == (True, [])
    assert "127.0.0.1/..." in done.err
    assert "secret" not in done.out + done.err


def test_cameras_that_look_alike_keep_their_own_drawings(command, detector_package, tmp_path):
    with network_camera() as address:
        records = [
            json.loads(
                command(
                    "run",
                    detector_package,
                    f"camera:HTTP://{address}/password=secret_channel={channel}",
                    *("--jsonl", "--limit", 1, "--draw", tmp_path),
                ).out
            )
            for channel in (1, 2, 1)
        ]
    assert "secret" not in str(records).replace(str(tmp_path), "")
    assert records[0]["input"] == records[2]["input"] != records[1]["input"]
    assert {Path(record["drawing"]) for record in records} == set(tmp_path.iterdir())
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("earlier_video", [False, True])
def test_opencv_and_ffmpeg_print_nothing_from_the_sdk(detector_package, tmp_path, earlier_video):
    moving_square(clip := tmp_path / "clip.mp4", 2)
    script = (
        "import sys, sdk, cv2\n"
        f"if {earlier_video}: cv2.VideoCapture({str(clip)!r}).read()\n"
        "for _ in sdk.load_model(sys.argv[1]).stream(sys.argv[2:], on_error=print): break"
    )
    talkative = {"OPENCV_FFMPEG_LOGLEVEL": "56", "OPENCV_VIDEOIO_DEBUG": "1"}
    with socket.socket() as closed, network_camera() as address:
        closed.bind(("127.0.0.1", 0))
        refusing = f"RTSP://127.0.0.1:{closed.getsockname()[1]}/password=secret"
        done = subprocess.run(
            [
                sys.executable,
                "-c",
                script,
                detector_package,
                refusing,
                f"camera:http://{address}?secret",
            ],
            env={**os.environ, **talkative},
            cwd=ROOT,
            capture_output=True,
            text=True,
            check=True,
        )
    before, _, after = done.stdout.partition("Cannot open the camera ")
    assert after.startswith("rtsp://127.0.0.1:") and bool(before) == earlier_video
    assert "secret" not in done.stdout + done.stderr
