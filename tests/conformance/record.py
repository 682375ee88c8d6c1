"""The node tests' outcomes as the repository keeps them: counts, by group and reason."""

import collections
import json
from pathlib import Path

from tests.conformance.cases import GROUPS, group_of
from tests.conformance.running import CRASHED, PASSED, REFUSED, WRONG

RECORD = Path(__file__).with_name("record.json")


def tally(cases, outcomes):
    record = {}
    for group in GROUPS:
        found = [outcomes[case.name] for case in cases if group_of(case) == group]
        kinds = collections.Counter(outcome.kind for outcome in found)
        reasons = collections.Counter(reason for kind, reason in found if kind == REFUSED)
        record[group] = {kind: kinds[kind] for kind in (PASSED, REFUSED, WRONG, CRASHED)}
        record[group]["reasons"] = dict(sorted(reasons.items()))
    return record


def count_cases(counts):
    return sum(counts[kind] for kind in (PASSED, REFUSED, WRONG, CRASHED))


def faults(outcomes):
    return {name: outcome for name, outcome in outcomes.items() if outcome.kind in (WRONG, CRASHED)}


def read_record():
    return json.loads(RECORD.read_text())
