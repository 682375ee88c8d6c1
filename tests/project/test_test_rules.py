"""The rules in tests/conftest.py, tried on a small suite of their own."""

import pytest

from tests import ROOT

SUITE = """
import pytest

def test_plain(): pass
def test_corpus(corpus): pass
def test_hardware(): pytest.skip("absent hardware: no AVX-512")

@pytest.mark.skipif(True, reason="no QEMU")
def test_tool(): pass

@pytest.mark.full
def test_full_size(): pass
"""


@pytest.fixture
def suite(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("SIGHTPACK_CORPUS", "absent")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.delenv("CI", raising=False)
    pytester.makeconftest((ROOT / "tests" / "conftest.py").read_text())
    pytester.makeini("[pytest]\nmarkers = full")
    pytester.makepyfile(test_suite=SUITE)
    return pytester


def test_full_size_tests_run_only_on_request(suite):
    suite.runpytest_subprocess().assert_outcomes(passed=1, skipped=3, deselected=1)
    suite.runpytest_subprocess("--full").assert_outcomes(passed=2, skipped=3)


def test_ci_skips_only_for_absent_hardware(suite, monkeypatch):
    monkeypatch.setenv("CI", "true")
    suite.makepyfile(test_module="import pytest\npytest.importorskip('no_such_module')")
    result = suite.runpytest_subprocess("--continue-on-collection-errors")
    result.assert_outcomes(passed=1, skipped=1, errors=3)


def test_deferred_skips_are_judged_by_the_second_run(suite, monkeypatch):
    monkeypatch.setenv("CI", "true")
    suite.runpytest_subprocess("--defer-skips=later").assert_outcomes(passed=1, skipped=3)
    listed = (suite.path / "later").read_text().split()
    assert listed == ["test_suite.py::test_corpus", "test_suite.py::test_tool"]
    suite.runpytest_subprocess("@later").assert_outcomes(errors=2)
