"""Runs ONNX's node tests, then rewrites their record and docs/operators.md."""

import argparse
import json
import sys

from tests.conformance.cases import plain_cases
from tests.conformance.page import COMMAND, PAGE, render
from tests.conformance.record import RECORD, faults, read_record, tally
from tests.conformance.running import run_cases


def main():
    parser = argparse.ArgumentParser(COMMAND, description=__doc__)
    parser.add_argument(
        "--page", action="store_true", help="only rewrite the page, from the record"
    )
    if not parser.parse_args().page:
        outcomes = run_cases(plain_cases())
        if found := faults(outcomes):
            sys.exit("\n".join(f"{name}: {kind}: {why}" for name, (kind, why) in found.items()))
        RECORD.write_text(json.dumps(tally(plain_cases(), outcomes), indent=2) + "\n")
    PAGE.write_text(render(read_record()))


if __name__ == "__main__":
    main()
