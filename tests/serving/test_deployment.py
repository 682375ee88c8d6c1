"""Installing the server, and the files that deploy it."""

import json
import re

import pytest
import yaml

from serving import connect
from tests import ROOT
from tests.project.commands import build_wheel, copy_checkout, run
from tests.project.test_install import new_environment
from tests.sdk.models import squares
from tests.serving.helpers import encoded, install

PIXELS, LABELS, _ = squares()
OLDEST = "grpcio==1.62.0", "protobuf==4.25.0", "prometheus-client==0.20.0", "hpack==4.1.0"
CLIENT = """
import json, sys, serving
model = serving.connect(sys.argv[1])
print(json.dumps([model.predict("a.png").labels, next(model.stream("a.png")).labels]))
"""


@pytest.mark.full
@pytest.mark.parametrize(("version", "pins"), [("3.9", OLDEST), ("3.13", ())])
def test_server_and_client_from_a_wheel(serve, package, tmp_path, version, pins):
    wheel = build_wheel(copy_checkout(tmp_path / "checkout"), tmp_path)
    programs = new_environment(version, tmp_path)
    python, pip = programs / "python", (programs / "pip", "install", "--no-compile")
    run(*pip, wheel, cwd=tmp_path)
    assert "[serve]" in run(programs / "sightpack", "serve", ".", cwd=tmp_path, succeeds=False)
    assert "[client]" in run(python, "-c", CLIENT, "x", cwd=tmp_path, succeeds=False)

    run(*pip, f"{wheel}[serve]", *pins, cwd=tmp_path)
    server = serve(package("detector"), python=python, variables={"PYTHONPATH": ""})
    (tmp_path / "a.png").write_bytes(encoded(PIXELS))
    assert json.loads(run(python, "-c", CLIENT, server.address, cwd=tmp_path)) == [LABELS] * 2
    with connect(server.address) as model:
        assert model.predict(PIXELS).labels == LABELS
    assert server.stop() == 0
    assert server.events("internal_error") + server.events("library") == []


def test_the_server_takes_the_arguments_of_the_image_and_of_kserve(serve, package, tmp_path):
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    program, command, *flags = json.loads(re.search(r"ENTRYPOINT (.*)", dockerfile)[1])
    runtime = yaml.safe_load((ROOT / "deploy" / "kserve-runtime.yaml").read_text())
    folder, *more = runtime["spec"]["containers"][0]["args"]
    assert (program, command, folder) == ("sightpack", "serve", "/mnt/models")
    install(package("detector"), tmp_path / "2" / "model.sight")
    flags += [flag.replace("{{.Name}}", "street") for flag in more]
    server = serve(tmp_path, *flags, "--host=127.0.0.1", "--port=0", "--metrics-port=0")
    with connect(server.address, "street", 2) as model:
        assert model.predict(PIXELS).labels == LABELS


def test_the_manuals_programs_run(serve, package, tmp_path, monkeypatch, capsys):
    server = serve(package("detector"), "--name=yolox")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "street.jpg").write_bytes(encoded(PIXELS, "JPEG"))
    manual = (ROOT / "docs" / "clients.md").read_text()
    for source in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(source.replace("localhost:8001", server.address), {})
    assert (tmp_path / "drawn.jpg").is_file()
    assert "[b'red' b'blue']" in capsys.readouterr().out
