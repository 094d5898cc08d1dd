"""Reads the XML reports of gtest, pytest and other programs into events."""

from __future__ import annotations

import codecs
import re
from typing import Any, Iterator

from .protocol import Event, shorten

_FORBIDDEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#(?:x0*1?[0-8B-F]|0*(?:[0-8]|1[124-9]|2\\d|3[01]));")
_ALLOWED = {"&#x0D;", "&#xD;"}


def read_report(path: str) -> Iterator[Event]:
    """One `case` for each test, then `report`, which has an `error` unless the file was whole."""
    from xml.etree.ElementTree import ParseError, XMLPullParser

    parser: Any = XMLPullParser(["end"])
    decoder = codecs.getincrementaldecoder("utf-8-sig")("backslashreplace")
    try:
        with open(path, "rb") as file:
            for chunk in iter(lambda: file.read(1 << 20), b""):
                parser.feed(_FORBIDDEN.sub(lambda bad: bad[0] if bad[0] in _ALLOWED else "?", decoder.decode(chunk)))
                for _, element in parser.read_events():
                    if element.tag == "testcase":
                        yield _case(element)
                        element.clear()
                    elif element.tag == "testsuite" and element.findall("error") + element.findall("failure"):
                        yield _case(element)  # its set-up failed
        parser.close()
    except FileNotFoundError:
        yield {"event": "report", "error": "wrote no report"}
    except (OSError, ParseError) as error:
        yield {"event": "report", "error": f"left a report that is not whole ({error})"}
    else:
        yield {"event": "report", "error": None}


def _case(element: Any) -> Event:
    failures = element.findall("failure") + element.findall("error")
    skips = element.findall("skipped")
    not_run = element.get("status") in ("notrun", "disabled") or element.get("result") in ("skipped", "suppressed")
    failed = failures or element.get("status") in ("fail", "failed")
    suite, name = element.get("classname", ""), element.get("name", "")
    try:
        seconds = float(element.get("time", 0))
    except ValueError:
        seconds = 0
    return {
        "event": "case",
        "test": f"{suite}.{name}" if suite and suite != name else name,
        "outcome": "failed" if failed else "skipped" if skips or not_run else "passed",
        "seconds": seconds if 0 <= seconds < 1e9 else 0,
        "message": shorten("\n".join((each.text or each.get("message", "")).strip() for each in failures or skips)),
        "properties": {each.get("name", ""): each.get("value", "")[:200] for each in element.findall("*/property")},
    }
