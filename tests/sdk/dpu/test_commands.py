"""check, inspect, doctor, bench, run, eval and serve, with DPU packages."""

import hashlib
import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.serving.process import ServerProcess
from sdk import load_model
from sdk.package.compact.residues import Residues
from sdk.package.compact.sketch import Sketch
from sdk.package.reading import Package
from sdk.package.tensor_files import encode
from tests.sdk.dpu import board_cases
from tests.sdk.dpu.board_cases import FINGERPRINT, OLDER_FINGERPRINT, images, python_on_board
from tests.sdk.helpers import members_of, rezip, with_manifest
from tests.support.vitis import board_environment, build_binding

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def unfinished(tmp_path_factory):
    return board_cases.packages(tmp_path_factory)[0]


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    return board_cases.packages(tmp_path_factory)[1]


def on_board(*arguments, **options):
    return python_on_board("-m", "sdk", *arguments, **options)


def with_stored(source, destination, group, change):
    """Copy a package, changing the last array of one group of its DPU reference."""
    members = members_of(source)
    *_, name = json.loads(members["manifest.json"])["dpu"]["reference"][group].values()
    members[name] = encode(change(np.load(io.BytesIO(members[name]))))
    entry = {"size": len(members[name]), "sha256": hashlib.sha256(members[name]).hexdigest()}
    rezip(destination, members)
    return with_manifest(destination, destination, lambda m: m["members"].update({name: entry}))


def test_check_finds_the_hardware_equal_to_the_simulation(finished):
    done = on_board("check", finished, batch=3, shuffle=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count(" values differ from the simulation, largest step 0") == 2
    assert "runs on the DPU exactly as simulated, and gives its stored answer" in done.stdout


def test_check_reports_one_wrong_value_in_each_region(finished):
    done = on_board("check", finished, "--json", corrupt=4, batch=64)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["hardware_checked"]) == (1, False, True)
    found = [(r["input_step"], r["differing_values"], r["largest_step"]) for r in report["regions"]]
    assert found == [(0, 1, 4)] * 2
    assert report["relative_errors"]["logits"] <= report["tolerance"]
    assert "disagrees with the simulation in region 0, 1" in done.stderr


def test_check_generates_inputs_where_none_are_stored(finished, command, tmp_path):
    bare = with_manifest(finished, tmp_path / "m.sight", lambda m: m["dpu"].update(reference=None))
    done = on_board("check", bare)
    assert (done.returncode, done.stdout.count("generated input; 0 of ")) == (0, 2)
    assert "no stored answer" in done.stdout
    done = on_board("check", bare, corrupt=1)
    assert (done.returncode, done.stdout.count("generated input; 1 of ")) == (1, 2)
    done = command("check", bare, "--device", "dpu-sim")
    assert (done.status, "without --no-verify" in done.err) == (1, True)


def test_check_in_simulation_says_that_it_checked_no_hardware(unfinished, command):
    done = command("check", unfinished, "--device", "dpu-sim")
    assert (done.status, "no hardware was checked" in done.out) == (0, True)
    report = json.loads(command("check", unfinished, "--device", "dpu-sim", "--json").out)
    assert (report["ok"], report["hardware_checked"], report["device"]) == (True, False, "dpu-sim")
    assert [region["differing_values"] for region in report["regions"]] == [None, None]
    assert "sightpack dpu export" in command("check", unfinished, "--device", "dpu").err


def test_a_host_that_rounds_otherwise_does_not_reach_the_outputs(unfinished, command, tmp_path):
    path = with_stored(unfinished, tmp_path / "m.sight", "inputs", lambda x: x + np.float32(0.003))
    done = command("check", path, "--device", "dpu-sim", "--json")
    report = json.loads(done.out)
    assert (done.status, [region["input_step"] for region in report["regions"]]) == (0, [1, 0])
    assert report["relative_errors"] == {"logits": 0}


@pytest.mark.parametrize(
    ("group", "change", "step", "status"),
    [
        ("region_inputs", lambda array: array - np.int8(1), 1, 0),
        ("region_inputs", lambda array: array - np.int8(2), 2, 1),
        ("region_inputs", lambda array: array[:, 1:], 255, 1),
        ("region_inputs", lambda array: Residues.of(array - np.int8(1)), 1, 0),
        ("region_inputs", lambda array: Residues.of(array - np.int8(3)), 255, 1),
        ("outputs", lambda array: -array, 0, 1),
        ("outputs", lambda array: Sketch.of(array, 100), 0, 0),
        ("outputs", lambda array: Sketch.of(array[..., 1:], 100), 0, 1),
    ],
)
def test_check_allows_the_host_one_step(unfinished, command, tmp_path, group, change, step, status):
    path = with_stored(unfinished, tmp_path / "m.sight", group, change)
    # So that a changed region input is judged by its steps alone.
    with_manifest(path, path, lambda manifest: manifest["dpu"]["reference"].update(tolerance=1))
    done = command("check", path, "--device", "dpu-sim", "--json")
    assert (done.status, json.loads(done.out)["regions"][1]["input_step"]) == (status, step)
    assert ("disagrees with its stored answer" in done.err) == bool(status)


def test_inspect_shows_the_plan(unfinished, finished, command):
    with Package(unfinished) as package:
        report = package.manifest.dpu.report
    text = command("inspect", unfinished).out
    ((reason, operators),) = [item for item in report.left_out.items() if "bent" in str(item[1])]
    assert text.index(reason) < text.index(operators[0])
    shown = f"DPUCZDX8G_ISA1_B4096, fingerprint {FINGERPRINT}", "not finished", "0: 16x16x3 at"
    for part in (*shown, *report.describe(), "runs here only on 'dpu-sim'"):
        assert part in text
    assert "not finished" not in command("inspect", finished).out
    for path, is_finished in ((unfinished, False), (finished, True)):
        plan = json.loads(command("inspect", path, "--json").out)["dpu"]
        assert (plan["finished"], len(plan["regions"])) == (is_finished, 2)
        assert (plan["report"]["left_out"], plan["report"]["share"]) == (report.left_out, 1)


def doctors_dpu(output):
    report = json.loads(output)
    assert report["ok"]
    return {c["name"]: c for c in report["checks"] if c["name"] in ("VART", "device dpu")}


def test_doctor_reports_vart_and_the_fingerprint_and_needs_neither(command):
    (absent,) = doctors_dpu(command("doctor", "--json").out).values()
    assert (absent["ok"], "no VART" in absent["detail"]) == (False, True)
    found = doctors_dpu(on_board("doctor", "--json", fingerprint=OLDER_FINGERPRINT).stdout)
    assert found["VART"]["ok"] and found["device dpu"]["ok"]
    assert OLDER_FINGERPRINT in found["device dpu"]["detail"]
    found = doctors_dpu(on_board("doctor", "--json", cores=0).stdout)
    assert found["VART"]["ok"] and "No DPU answers" in found["device dpu"]["detail"]


def test_bench_disowns_the_simulations_times(finished, command):
    arguments = "bench", finished, "--runs", "2", "--profile"
    assert "say nothing about the DPU's" in command(*arguments, "--device", "dpu-sim").out
    assert "note" in json.loads(command(*arguments, "--device", "dpu-sim", "--json").out)
    report = json.loads(on_board(*arguments, "--json").stdout)
    assert (report["device"], "note" in report) == ("dpu", False)


def test_run_and_eval_agree_on_both_devices(finished, command, tmp_path):
    folder = finished.with_name("images")
    simulated = command("run", finished, folder, "--device", "dpu-sim")
    assert (simulated.status, len(simulated.out.split(".png"))) == (0, 9)
    assert on_board("run", finished, folder, "--device", "dpu", batch=3).stdout == simulated.out
    with load_model(finished, "dpu-sim") as model:
        for path in folder.iterdir():
            (tmp_path / (label := model.predict(path).labels[0])).mkdir(exist_ok=True)
            shutil.copy(path, tmp_path / label)
    assert (
        json.loads(on_board("eval", finished, "--images", tmp_path, "--json").stdout)["top1"] == 1
    )


def test_the_server_runs_instances_on_the_dpu_and_explains_what_it_cannot(
    unfinished, finished, tmp_path
):
    from serving import connect
    from tests.serving.helpers import client_of

    models = tmp_path / "models"
    models.mkdir()
    for name, path in {"one": finished, "two": finished, "early": unfinished}.items():
        shutil.copy(path, models / f"{name}.sight")
    shutil.copy(unfinished, models / "simulated.sight")
    variables = board_environment(build_binding(), FINGERPRINT, batch=3, lock=tmp_path / "lock")
    flags = "--threads=2", "--device=two=dpu", "--device=simulated=dpu-sim"
    with load_model(finished, "dpu-sim") as local:
        expected = local.predict(images())
    with ServerProcess(models, *flags, variables=variables) as server:
        loaded = {line["model"]: line["device"] for line in server.events("loaded")}
        assert loaded == {"one": "dpu", "two": "dpu", "simulated": "dpu-sim"}
        assert "is not finished" in server.events("load_failed")[0]["reason"]
        for name in loaded:
            with connect(server.address, name) as remote, ThreadPoolExecutor(4) as pool:
                for result, wanted in zip(pool.map(remote.predict, images()), expected):
                    np.testing.assert_allclose(result.scores, wanted.scores, rtol=1e-6)
        with client_of(server) as client:
            (group,) = client.get_model_config("one", as_json=True)["config"]["instance_group"]
        assert (group["kind"], group["count"]) == ("KIND_CPU", 2)
        assert server.stop() == 0
