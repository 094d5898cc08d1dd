"""Follows Catch2 through its XML reporter. Versions 2 and 3 take different options for that."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from ..events import Note, ReportWanted
from ..launchers import libraries
from ..loop import Reader
from ..protocol import Job
from . import catch2_arguments
from .base import CommandAdditions, RankContext
from .catch2_arguments import SPEC, Argument, specs_for
from .catch2_stream import Catch2Stream
from .xml_listener import (
    Catalogue,
    DeclaredTest,
    PartSelection,
    XmlListener,
    is_at_prompt,
    output_to,
    part_selection,
    pipe_to,
)
from .xml_stream import RankEventWriter, elements_of

_OF_VERSION_2 = b"--list-test-names-only"  # an option that version 3 has dropped
_OUTPUT = ("--reporter", "--out")
_SELECTION = (SPEC, "--input-file", "--shard-count", "--shard-index")
# The list of reporters comes after that of the tests, and so shows that this one is whole.
_PRINTING_LIST = ["--list-test-names-only", "--verbosity", "high", "--list-reporters"]
_LISTED = re.compile(r'^(?:"(#.*)"|(.*))\t@(.*):(\d+)$', re.MULTILINE)
_OWN_FILE = re.compile(r"::out=((?:(?!::).)*)")


class Catch2Listener(XmlListener):
    banners = re.compile(
        r"^([-=~.]{79,80}|Filters: .*|Randomness seeded to: \d+|.* is a Catch2 v\S+ host application\."
        r"|Run with -\? for options|All tests passed .*|(test cases|assertions): .*)$",
        re.MULTILINE,
    )
    test_function = re.compile("CATCH2_INTERNAL_TE|C_A_T_C_H_+T_E_")

    def __init__(self) -> None:
        super().__init__()
        self._is_version_2: dict[str, bool] = {}  # by program

    def command(self, job: Job) -> list[str]:
        program, *words = job["argv"]
        replaced = [*_OUTPUT, "--rng-seed"]
        if job["list_only"]:
            replaced.append("--verbosity")
        if job["selection_file"]:
            replaced += _SELECTION
        return [program, *catch2_arguments.without(catch2_arguments.parse(words), *replaced)]

    def listen(self, context: RankContext) -> CommandAdditions:
        own, is_old = catch2_arguments.parse(context.job["argv"][1:]), self._is_old(context)
        arguments = _same_order_on_all_ranks(own, context, is_old)
        if context.job["list_only"]:
            listing = _PRINTING_LIST if is_old else ["--list-tests", "--reporter", f"xml::out={context.report}"]
            return CommandAdditions([*arguments, *listing], {})
        catalogue, selection = self.catalogue(context.job), part_selection(context.job)
        if selection:
            arguments += ["--input-file", _write_specs(selection, catalogue, own, is_old, context)]
        if is_at_prompt(context):
            return CommandAdditions([*arguments, "--break"], {})
        writer = RankEventWriter(context.send, catalogue, selection)
        return CommandAdditions(arguments + (_one_reporter if is_old else _several_reporters)(own, writer, context), {})

    def listed(self, context: RankContext) -> list[str]:
        entries = []
        with suppress(FileNotFoundError):
            entries = _printed_list(context) if self._is_old(context) else _xml_list(context)
        catalogue = Catalogue(entries)
        catalogue.save(context.job)
        return list(catalogue.entries)

    def heading(self, name: str) -> str:
        return rf"-{{79}}\n{re.escape(name)}\n(?: .*\n)*-{{79}}\n"

    def _is_old(self, context: RankContext) -> bool:
        program = context.job["argv"][0]
        if program not in self._is_version_2:
            self._is_version_2[program] = libraries.has_text(context.job, context.env, _OF_VERSION_2)
        return self._is_version_2[program]


def _same_order_on_all_ranks(own: list[Argument], context: RankContext, is_old: bool) -> list[str]:
    """Version 3 draws a seed in each process, and since 3.9 shuffles the tests by it."""
    seed = catch2_arguments.last(own, "--rng-seed")
    if seed in ("time", "random-device") or (seed is None and not is_old):
        seed = context.env["GPUMATRIX_SEED"]
    arguments = ["--rng-seed", seed] if seed else []
    if not is_old and catch2_arguments.last(own, "--order") is None:
        arguments += ["--order", "decl"]
    return arguments


def _own_spec(own: list[Argument], is_old: bool) -> str:
    """The user's spec, in a form for use beside a name, which would also select a hidden test."""
    if catch2_arguments.values(own, "--input-file"):
        return ""
    spec = catch2_arguments.joined(catch2_arguments.values(own, SPEC))
    return spec if spec and is_old else catch2_arguments.explicit(spec)  # version 2 hides no test from any spec


def _write_specs(
    selection: PartSelection, catalogue: Catalogue, own: list[Argument], is_old: bool, context: RankContext
) -> str:
    path = f"{context.scratch}/catch2-specs"
    if not os.path.exists(path):
        is_all = bool(catalogue.entries) and all(each.option == SPEC or each.option not in _SELECTION for each in own)
        specs = specs_for(selection.to_run, catalogue, _own_spec(own, is_old), is_all)
        with open(path, "w", encoding="utf-8") as file:
            file.writelines(f"{spec}\n" for spec in specs)
    return path


def _several_reporters(own: list[Argument], writer: RankEventWriter, context: RankContext) -> list[str]:
    """The reporters for version 3. Each names its output: `main` may add one without, and only one may have none."""
    stream = Catch2Stream(writer, lambda text: context.log(text.encode()), is_only_reporter=False)
    reporters = []
    for reporter in catch2_arguments.values(own, "--reporter") or ["console"]:
        found = _OWN_FILE.search(reporter)
        path = found[1] if found else catch2_arguments.last(own, "--out") or "-"
        reporter = _OWN_FILE.sub("", reporter)
        if not _is_left_to_us(reporter, path, context):
            reporters.append(f"{reporter}::out={'-' if context.rank else path}")
    reporters = [f"xml::out={pipe_to(stream.feed, context)}", *(reporters or ["console::out=-"])]
    return [word for reporter in reporters for word in ("--reporter", reporter)]


def _one_reporter(own: list[Argument], writer: RankEventWriter, context: RankContext) -> list[str]:
    reporter = catch2_arguments.last(own, "--reporter") or "console"
    path = catch2_arguments.last(own, "--out") or "-"
    show: Reader = context.log
    if reporter in ("console", "compact", "xml"):
        show = output_to(path, context)
    elif not _is_left_to_us(reporter, path, context):
        context.send(
            Note(event="note", text=f"--reporter {reporter} was not used: Catch2 2 takes only one, and we need it")
        )
    stream = Catch2Stream(writer, lambda text: show(text.encode()), is_only_reporter=reporter != "xml")

    def read(data: bytes) -> None:
        if reporter == "xml":
            show(data)
        stream.feed(data)

    return ["--reporter", "xml", "--out", pipe_to(read, context)]


def _is_left_to_us(reporter: str, path: str, context: RankContext) -> bool:
    """A JUnit file is written afterwards, for all ranks and attempts."""
    if reporter.partition("::")[0].lower() != "junit" or path.startswith(("-", "%", "/dev/")):
        return False
    context.send(ReportWanted(event="report-wanted", path=os.path.join(context.job["cwd"], path)))
    return True


def _printed_list(context: RankContext) -> list[DeclaredTest]:
    """Reads the list of version 2, which goes only to its standard output."""
    with open(f"{context.job['log']}/rank-{context.rank}.log", encoding="utf-8", errors="backslashreplace") as log:
        text = log.read()
    found = _LISTED.findall(text) if "Available reporters:" in text else []
    return [DeclaredTest((quoted or name).strip(), file, int(line)) for quoted, name, file, line in found]


def _xml_list(context: RankContext) -> list[DeclaredTest]:
    with open(context.report, "rb") as file:
        xml = file.read()
    cases = elements_of(xml, "TestCase", with_children=("TestCase", "SourceInfo")) if b"</MatchingTests>" in xml else []
    return [
        DeclaredTest(case.text_of("Name"), place.text_of("File"), int(place.text_of("Line")), tags=case.text_of("Tags"))
        for case in cases
        for place in case.children
        if place.tag == "SourceInfo"
    ]
