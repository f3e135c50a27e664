"""The rules of the sources that no compiler enforces. Each check is also shown a planted breach."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TABLE = "passes/table.c"
NAME_TEST = re.compile(
    r"\b(ap_is|ap_name_of|ap_find_row|mlirOperationGetName)\s*\("
    r"|\b(strn?cmp|memcmp|strstr|fnmatch|ap_ref_is)\s*\([^;{]*\bdef->name\b"
)


def sources(folder):
    """By path, without comments."""
    return {
        str(path.relative_to(ROOT)): re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
        for path in (ROOT / folder).rglob("*.[ch]")
    }


def planted(folder, path, line):
    files = sources(folder)
    return files | {path: f"{files[path]}\n{line}\n"}


def circle_in(files):
    """A .c file and its .h are one module."""
    uses = {}
    for path, text in files.items():
        included = re.findall(r'#\s*include "(.+)\.h"', text)
        uses.setdefault(path[:-2], set()).update(set(included) - {path[:-2]})
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def calls_of_passes(files):
    """Outside the table, the function of a pass is named only where it is defined."""
    functions = set(re.findall(r'\bPASS\(\s*"[\w-]+",\s*(\w+)', files[TABLE]))
    assert {"ap_propagate", "ap_overlap"} <= functions
    return [
        (path, word)
        for path, text in files.items()
        for word in re.findall(r"\w+", re.sub(r"AP_DEFINE_PASS\(\w+\)", "", text))
        if path != TABLE and word in functions
    ]


def name_tests_in(files):
    return [(path, found[0]) for path, text in files.items() for found in NAME_TEST.finditer(text)]


@pytest.mark.parametrize("folder", ["ir", "passes"])
def test_includes_form_no_circle(folder):
    assert circle_in(sources(folder)) == []


@pytest.mark.parametrize("path", ["ir/program.c", "ir/op.h"])
def test_a_planted_circle_is_found(path):
    assert "ir/builder" in circle_in(planted("ir", path, '#include "ir/builder.h"'))


def test_no_pass_calls_another():
    assert calls_of_passes(sources("passes")) == []


def test_a_planted_call_is_found():
    files = planted("passes", "passes/memory/amp.c", "AP_TRY(ap_partition(p, f, o));")
    assert ("passes/memory/amp.c", "ap_partition") in calls_of_passes(files)


def test_no_pass_tests_the_name_of_an_op():
    assert name_tests_in(sources("passes")) == []


@pytest.mark.parametrize(
    "line",
    [
        'if (ap_is(op, "ap.add"))',
        'if (strcmp(op.def->name, "ap.add") == 0)',
        'if (ap_ref_is(ap_name_of(op), "ap.add"))',
        'if (op.def == ap_find_row(table, ap_ref("ap.add")))',
    ],
)
def test_a_planted_name_test_is_found(line):
    assert "passes/rewrite.c" in dict(name_tests_in(planted("passes", "passes/rewrite.c", line)))
