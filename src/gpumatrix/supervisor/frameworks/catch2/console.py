"""Catch2 2 takes only one reporter, which must be ours. This writes the gist of its console's output from the XML."""

from __future__ import annotations

from ..xml.stream import Element

_WIDTH = 79
_COLUMNS = {"successes": "passed", "failures": "failed", "expectedFailures": "failed as expected"}


def failure(test: str | None, assertion: Element, complaint: str) -> str:
    rule = "-" * _WIDTH
    return f"{rule}\n{test}\n{rule}\n{assertion.get('filename')}:{assertion.get('line')}: FAILED:\n{complaint}\n\n"


def summary(cases: Element, assertions: Element) -> str:
    if not _total(cases):
        text = "No tests ran"
    elif _total(assertions) and cases.number("successes") == _total(cases):
        text = f"All tests passed ({_plural(assertions, 'assertion')} in {_plural(cases, 'test case')})"
    else:
        text = f"{_row('test cases', cases)}\n{_row('assertions', assertions)}"
    return f"{'=' * _WIDTH}\n{text}\n\n"


def _total(counts: Element) -> int:
    return sum(map(counts.number, _COLUMNS))


def _plural(counts: Element, noun: str) -> str:
    passed = counts.number("successes")
    return f"{passed} {noun}" if passed == 1 else f"{passed} {noun}s"


def _row(label: str, counts: Element) -> str:
    cells = [f"{counts.number(attribute)} {word}" for attribute, word in _COLUMNS.items() if counts.number(attribute)]
    return " | ".join([f"{label}: {_total(counts) or '- none -'}", *cells])
