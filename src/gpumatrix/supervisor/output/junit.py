"""Reads the XML reports of gtest, pytest and other programs into events."""

from __future__ import annotations

import codecs
import re
from typing import Any, Iterator

from ..events import CaseReported, ReportEvent, ReportRead, TestOutcome
from ..protocol import shorten
from .traces import without_traces

_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#(?:x0*1?[0-8B-F]|0*(?:[0-8]|1[124-9]|2\\d|3[01]));")
_ALLOWED = {"&#x0D;", "&#xD;"}


def read_report(path: str) -> Iterator[ReportEvent]:
    """Yields a `case` for each test, then `report`, which has an `error` unless the file was whole."""
    from xml.etree.ElementTree import ParseError, XMLPullParser

    parser: Any = XMLPullParser(["start", "end"])
    suite = ""
    decoder = codecs.getincrementaldecoder("utf-8-sig")("backslashreplace")
    try:
        with open(path, "rb") as file:
            for chunk in iter(lambda: file.read(1 << 20), b""):
                parser.feed(_FORBIDDEN.sub(lambda bad: bad[0] if bad[0] in _ALLOWED else "?", decoder.decode(chunk)))
                for moment, element in parser.read_events():
                    if moment == "start":
                        suite = element.get("name", "") if element.tag == "testsuite" else suite
                    elif element.tag == "testcase":
                        yield _case(element, suite)
                        element.clear()
                    elif element.tag == "testsuite" and _failures(element):
                        yield _case(element, suite)
        parser.close()
    except FileNotFoundError:
        yield ReportRead(event="report", error="wrote no report", missing=True)
    except (OSError, ParseError) as error:
        yield ReportRead(event="report", error=f"left a report that is not whole ({error})")
    else:
        yield ReportRead(event="report", error=None)


def _case(element: Any, within: str) -> CaseReported:
    """The event for a test's element. `within` names the testsuite element around it."""
    suite, name = element.get("classname", ""), element.get("name", "")
    reasons = _failures(element) or element.findall("skipped")
    case = CaseReported(
        event="case",
        test=f"{suite}.{name}" if suite and suite != name else name,
        outcome=_outcome(element),
        seconds=_seconds(element),
        message=shorten("\n".join((each.text or each.get("message", "")).strip() for each in reasons)),
        properties={each.get("name", ""): each.get("value", "")[:200] for each in element.findall("*/property")},
    )
    if not name or element.tag == "testsuite":
        case["test"], case["outside"] = f"{within} (set-up or teardown)".lstrip(), True
    if case["outcome"] == "failed":
        case["output"] = shorten(
            without_traces(element.findtext("system-out", "") + element.findtext("system-err", ""))
        )
    return case


def _failures(element: Any) -> list[Any]:
    return [*element.findall("failure"), *element.findall("error")]


def _outcome(element: Any) -> TestOutcome:
    if _failures(element) or element.get("status") in ("fail", "failed"):
        return "failed"
    not_run = element.get("status") in ("notrun", "disabled") or element.get("result") in ("skipped", "suppressed")
    return "skipped" if not_run or element.findall("skipped") else "passed"


def _seconds(element: Any) -> float:
    try:
        seconds = float(element.get("time", 0))
    except ValueError:
        return 0
    return seconds if 0 <= seconds < 1e9 else 0
