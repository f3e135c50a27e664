"""Prints the totals of a meson test log, counting the cases inside each test program.

Further arguments are outputs of pytest. One that is missing, or has no totals, is a failure.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

CHECK_TOTALS = re.compile(r"^\d+%: Checks: (\d+), Failures: (\d+), Errors: (\d+)$", re.MULTILINE)
LIT_TOTAL = re.compile(r"^  (?P<word>[A-Z][a-zA-Z ]*?) *: +(?P<count>\d+) \(", re.MULTILINE)
PYTEST_LINE = re.compile(r"^[= ]*\d+ \w+(?:, \d+ \w+)* in [\d.]+s", re.MULTILINE)
PYTEST_TOTAL = re.compile(r"(?P<count>\d+) (?P<word>\w+)")
OUTCOMES = {
    "passed": "passed",
    "failed": "failed",
    "error": "failed",
    "errors": "failed",
    "unresolved": "failed",
    "skipped": "skipped",
    "unsupported": "skipped",
}


def reported_cases(output: str) -> Counter[str]:
    """The totals that Check, lit or pytest printed."""
    cases: Counter[str] = Counter()
    for total, failures, errors in CHECK_TOTALS.findall(output):
        failed = int(failures) + int(errors)
        cases.update(passed=int(total) - failed, failed=failed)
    pytest_lines = "\n".join(PYTEST_LINE.findall(output)[-1:])
    for match in [*LIT_TOTAL.finditer(output), *PYTEST_TOTAL.finditer(pytest_lines)]:
        if outcome := OUTCOMES.get(match["word"].lower()):
            cases[outcome] += int(match["count"])
    return cases


def cases_of(result: str, output: str) -> Counter[str]:
    """A program that reports no case is one, and one that fails has at least one failure."""
    cases = reported_cases(output)
    outcome = {"OK": "passed", "SKIP": "skipped"}.get(result, "failed")
    if not cases.total() or (outcome == "failed" and not cases["failed"]):
        cases[outcome] += 1
    return cases


def main() -> None:
    totals: Counter[str] = Counter()
    with open(sys.argv[1], encoding="utf-8") as log:
        for line in log:
            test = json.loads(line)
            totals += cases_of(test["result"], test.get("stdout", ""))
    for path in map(Path, sys.argv[2:]):
        output = path.read_text(errors="replace") if path.exists() else ""
        totals += reported_cases(output) or Counter(failed=1)
    print(f"{totals['passed']} passed, {totals['failed']} failed, {totals['skipped']} skipped")


if __name__ == "__main__":
    main()
