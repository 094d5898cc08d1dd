"""Has GoogleTest stream its results to a socket, and writes the filter for exactly some of a program's tests."""

from __future__ import annotations

import json
import linecache
import os
import re
import socket
from contextlib import suppress
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Mapping

from ..events import Note, ReportWanted
from ..loop import Reader, by_line
from ..protocol import Job, TestSelection
from .base import LONGEST_ARGUMENT, CommandAdditions, Listener, RankContext, distinguishing_lengths, glob_for
from .gtest_stream import GtestStream

_DISABLED = re.compile(r"(^|[/.])DISABLED_")
_RUN = "[ RUN      ] "
_BODY = re.compile(r"(\w+_Test)(?:<.*>)?::TestBody")
_ONE_SHARD = {"GTEST_TOTAL_SHARDS": "1", "GTEST_SHARD_INDEX": "0"}
SHORT = 2000  # characters
_PUNCTUATION = re.compile(r"[:*?\n]")  # a filter cannot quote these


class GtestListener(Listener):
    banners = re.compile(
        r"^(\[[-=]{10}\] |\[ +(RUN|OK|PASSED|SKIPPED|FAILED) +\] |Note: (Google Test|Randomizing|This is test shard)"
        r"| *\d+ FAILED TEST|\S+: Skipped$).*",
        re.MULTILINE,
    )
    marks = (_RUN, "[       OK ] ", "[  FAILED  ] ", "[  SKIPPED ] ", "[----------] ", "[==========] ")
    stopping_at_failures = MappingProxyType({"GTEST_BREAK_ON_FAILURE": "1"})

    def command(self, job: Job) -> list[str]:
        if not job["list_only"] and not job["selection_file"]:
            return job["argv"]
        return [word for word in job["argv"] if not word.startswith(("--gtest_total_shards=", "--gtest_shard_index="))]

    def listen(self, context: RankContext) -> CommandAdditions:
        output = f"--gtest_output=xml:{context.report}"
        if context.job["list_only"]:
            return CommandAdditions([output, "--gtest_list_tests"], _ONE_SHARD)
        _pass_on_own_output(context)
        arguments = [output, f"--gtest_stream_result_to=127.0.0.1:{_serve(context)}"]
        if not context.job["selection_file"]:
            return CommandAdditions(arguments, {})
        return CommandAdditions([*arguments, _selection_argument(context.job["selection_file"], context)], _ONE_SHARD)

    def listed(self, context: RankContext) -> list[str]:
        """The list keeps the disabled tests, which `main` may turn on. Otherwise the report calls them skipped.

        Only some versions leave out other shards, so we do that.
        """
        from xml.etree.ElementTree import ParseError, parse

        try:
            suites = parse(context.report).iter("testsuite")
        except (OSError, ParseError):
            return []
        tests = [f"{suite.get('name')}.{case.get('name')}" for suite in suites for case in suite.iter("testcase")]
        index, count = _shard(context)
        if count != "1" and not _is_on(context, "also_run_disabled_tests"):
            tests = [test for test in tests if not _DISABLED.search(test)]
        try:
            return tests[int(index) :: int(count)]
        except ValueError:  # gtest will say what is wrong with them
            return []

    def own_output(self, log: str, test: str) -> str | None:
        _, started, rest = log.rpartition(f"{_RUN}{test}\n")
        if not started:
            return None
        return re.split(rf"\[(?:  FAILED  |       OK |  SKIPPED )\] {re.escape(test)}", rest, maxsplit=1)[0]

    def marked_test(self, mark: str, started: Mapping[str, int], otherwise: str | None) -> str | None:
        _, is_start, test = mark.partition(_RUN)
        if is_start:
            return test if test in started else otherwise
        # With --gtest_brief the next test starts without a line.
        is_next = otherwise and "[  FAILED  ] " in mark and otherwise not in mark
        return otherwise if is_next else None

    def test_in_stack(self, functions: list[str], started: Mapping[str, int], near: str | None) -> str | None:
        """Many a `main` turns gtest's output off on all ranks but one, and a kernel may outlast its test."""
        classes = {found[1] for found in map(_BODY.search, functions) if found}
        if not classes:
            return None
        if near and _class_of(near) in classes:
            return near
        tests = [test for test in started if _class_of(test) in classes]
        earlier = [test for test in tests if started[test] <= started.get(near or "", -1)]
        if earlier:
            return earlier[-1]
        return tests[0] if len(tests) == 1 else None


def _class_of(test: str) -> str:
    """Suite_Name_Test, also for Prefix/Suite.Name/0 and Suite/0.Name."""
    suite, _, name = test.partition(".")
    is_typed = "/" not in name and "/" in suite
    return f"{suite.split('/')[-2 if is_typed else -1]}_{name.partition('/')[0]}_Test"


def _serve(context: RankContext) -> int:
    """Listens for a rank's stream, and returns the port."""

    def source_line(file: str, line: int) -> str:
        with suppress(SyntaxError, ValueError):  # not UTF-8
            return linecache.getline(os.path.join(context.job["cwd"], file), line)
        return ""

    def on_connection() -> Reader:
        stream = GtestStream(source_line, _is_on(context, "fail_fast"))

        def on_line(line: bytes) -> None:
            for event in stream.feed(line):
                context.send(event)

        return by_line(on_line)

    server = socket.socket()
    server.bind(("127.0.0.1", 0))
    context.loop.listen(server, on_connection)
    return int(server.getsockname()[1])


def _gtest_flag(context: RankContext, name: str) -> str | None:
    """The value of a gtest flag, as the user has set it by an argument or a variable."""
    for argument in reversed(context.job["argv"]):
        flag, _, value = argument.partition("=")
        if flag == f"--gtest_{name}":
            return value
    return context.env.get(f"GTEST_{name.upper()}")


def _shard(context: RankContext) -> tuple[str, str]:
    """The index of the shard that the user has chosen, and the number of shards."""
    return _gtest_flag(context, "shard_index") or "0", _gtest_flag(context, "total_shards") or "1"


def _is_on(context: RankContext, name: str) -> bool:
    value = _gtest_flag(context, name)
    return value is not None and not value.startswith(("0", "f", "F"))


def _pass_on_own_output(context: RankContext) -> None:
    """Our --gtest_output replaces the user's."""
    kind, _, path = (_gtest_flag(context, "output") or "").partition(":")
    if kind == "xml":
        if path.endswith("/"):
            path += f"{os.path.basename(context.job['argv'][0])}.xml"
        context.send(
            ReportWanted(event="report-wanted", path=os.path.join(context.job["cwd"], path or "test_detail.xml"))
        )
    elif kind:
        context.send(Note(event="note", text=f"--gtest_output={kind} was not written; ask for xml, or read run.json"))


def _selection_argument(selection_file: str, context: RankContext) -> str:
    """The argument that selects the part's tests. It comes last, so it replaces the user's filter."""
    flag_file = f"{context.scratch}/gtest-flags"
    if not os.path.exists(flag_file):
        own = None if _shard(context)[1] != "1" else _gtest_flag(context, "filter") or "*"
        with open(selection_file, "rb") as part, open(flag_file, "w", encoding="utf-8") as flags:
            flags.write(f"--gtest_filter={filter_for(json.load(part), own)}")
    if os.path.getsize(flag_file) > LONGEST_ARGUMENT:
        return f"--gtest_flagfile={flag_file}"
    with open(flag_file, encoding="utf-8") as flags:
        return flags.read()


def filter_for(part: TestSelection, own: str | None) -> str:
    """A filter for exactly the part's tests. `own` selects all of them and the others, if there is such a filter.

    gtest copies its filter for every test, so a long one is worth shortening.
    """
    by_name = _by_name(part)
    if own is None or len(by_name) < SHORT or any(map(_PUNCTUATION.search, part["others"])):
        return by_name
    wanted, _, unwanted = own.partition("-")
    lengths = distinguishing_lengths(part["tests"], part["others"])
    others = sorted({glob_for(test, length) for test, length in lengths.items()})
    by_exclusion = f"{wanted or '*'}-{':'.join(filter(None, [unwanted, *others]))}"
    return min(by_name, by_exclusion, key=len)


def _by_name(part: TestSelection) -> str:
    """A filter that names each test. `?` stands in for punctuation, and what that lets in besides is ruled out."""
    wanted = [re.sub(r"[-:*\n]", "?", test) for test in part["tests"]]
    loose = [pattern.replace("[", "[[]") for pattern in wanted if "?" in pattern]
    lengths = {len(pattern) for pattern in wanted if "?" in pattern}
    suspects = [test for test in part["others"] if len(test) in lengths and not _PUNCTUATION.search(test)]
    unwanted = [test for test in suspects if any(fnmatchcase(test, pattern) for pattern in loose)]
    return f"{':'.join(wanted)}-{':'.join(unwanted)}"
