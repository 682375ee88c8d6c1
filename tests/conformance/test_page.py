from tests.conformance.cases import supported_operators
from tests.conformance.limits import LIMITS
from tests.conformance.page import COMMAND, PAGE, render
from tests.conformance.record import read_record


def test_the_page_of_operators_is_current():
    assert PAGE.read_text() == render(read_record()), f"Run `{COMMAND} --page`."


def test_limits_are_stated_only_for_supported_operators():
    assert LIMITS.keys() <= supported_operators()
