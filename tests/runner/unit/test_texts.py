"""Placeholders and globs, against the shell and against brute force."""

import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st

from gpumatrix.frameworks.globs import matches
from gpumatrix.frameworks.gtest import narrow_gtest_filter
from gpumatrix.manifest.placeholders import fill_shell

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
TEMPLATES = [
    "{source}/x",
    '"{source}/x"',
    "'{source}/x'",
    '"$(printf %s {source})/x"',
    """"$(printf %s "{source}")"/x""",
]


@seeded
@given(st.sampled_from(TEMPLATES), st.text(" '\"$`\\;*é(){}a!#", min_size=1, max_size=8))
def test_a_value_stays_text_in_a_shell_command(template, value):
    command = fill_shell(f": \"it's\" \\' ; printf '%s|' {template}", {"source": value})
    assert subprocess.check_output(["bash", "-c", command], text=True) == f"{value}/x|"


def test_braces_that_are_no_placeholders_stay():
    assert fill_shell("awk '{{print}}' ${HOME} {a,b} {} {sm}", {"sm": "90"}) == "awk '{print}' ${HOME} {a,b} {} 90"


def selects(gtest_filter, name):
    wanted, _, unwanted = gtest_filter.partition("-")
    found = [any(matches(glob, name) for glob in part.split(":")) for part in (wanted or "*", unwanted)]
    return found == [True, False]


GLOBS = st.lists(st.text("ab*?", min_size=1, max_size=5), min_size=1, max_size=2).map(":".join)
FILTERS = GLOBS | st.tuples(GLOBS, GLOBS).map("-".join)


@settings(seeded, max_examples=1500)
@given(FILTERS, FILTERS, st.text("ab", min_size=1, max_size=6))
def test_a_narrowed_filter_selects_what_both_select(first, second, name):
    assert selects(narrow_gtest_filter(first, second), name) == (selects(first, name) and selects(second, name))


def test_brackets_are_literal():
    assert matches("*[a-1]", "test[a-1]") and not matches("test[ab]", "testa")
