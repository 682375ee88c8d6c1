"""What all tests share: the corpus, the `--full` switch, and the rule that CI skips nothing."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from sdk.cli import main
from tests import ROOT

pytest_plugins = ["pytester"]

# A skip whose reason starts like this is the only kind that CI accepts.
ABSENT_HARDWARE = "absent hardware"

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full") or "full" in config.getoption("markexpr"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
    items[:] = [item for item in items if not item.get_closest_marker("full")]


def _fail_needless_skip(report):
    if os.environ.get("CI") != "true" or not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if not reason.lower().startswith(ABSENT_HARDWARE):
        report.outcome = "failed"
        report.longrepr = f'CI skips only for "{ABSENT_HARDWARE}: ...", not for: {reason}'
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_needless_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_needless_skip((yield))


@pytest.fixture(scope="session")
def corpus():
    """The folder of public models and photos that is kept outside the repository."""
    folder = Path(os.environ.get("SIGHTPACK_CORPUS") or ROOT.parent / "shared" / "corpus")
    if not (folder / "models").is_dir():
        pytest.skip(f"no test corpus at {folder}; SIGHTPACK_CORPUS names its folder")
    return folder.resolve()


@pytest.fixture
def command(capfd):
    """Runs `sightpack` in this process. What native code prints is caught too."""

    def run(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
