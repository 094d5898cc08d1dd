"""Follows doctest through its XML reporter, which runs beside the others."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Sequence

from ..loop import Reader
from ..protocol import Job
from . import doctest_options
from .base import CommandAdditions, RankContext
from .doctest_stream import DoctestOutput, DoctestStream
from .xml_listener import (
    Catalogue,
    DeclaredTest,
    XmlListener,
    is_at_prompt,
    output_to,
    part_selection,
    pipe_to,
    why_waived,
)
from .xml_stream import RankEventWriter, elements_of

_OUTPUT = ("reporters", "out", "quiet", "no-breaks")
_RANGE = ("first", "last")


class DoctestListener(XmlListener):
    banners = re.compile(r"^(={79}|\[doctest\] .*| *-> On rank \[\d+\] with .*)$", re.MULTILINE)
    test_function = re.compile("DOCTEST_ANON_(FUNC|CLASS|TMP)")

    def command(self, job: Job) -> list[str]:
        program, *words = job["argv"]
        replaced = [*_OUTPUT]
        if job["list_only"]:
            replaced += [*_RANGE, "no-skip"]
        if job["selection_file"]:
            replaced += [*_RANGE, "test-case-exclude" if self.catalogue(job).entries else "test-case"]
        return [program, *doctest_options.without(words, *replaced)]

    def listen(self, context: RankContext) -> CommandAdditions:
        own = context.job["argv"][1:]
        arguments = ["--dt-quiet=false"]
        if doctest_options.value(own, "order-by") == "rand" and not doctest_options.value(own, "rand-seed"):
            arguments.append(f"--dt-rand-seed={context.env['GPUMATRIX_SEED']}")
        if context.job["list_only"]:
            listing = ["--dt-list-test-cases", "--dt-no-skip=true", "--dt-reporters=xml", f"--dt-out={context.report}"]
            return CommandAdditions(arguments + listing, {})
        catalogue, selection = self.catalogue(context.job), part_selection(context.job)
        if selection and catalogue.entries:
            barred = {test for test in catalogue.entries if why_waived(context.job, test)}
            options, tests = doctest_options.narrowing(selection.to_run, catalogue, own, barred)
            arguments, selection = arguments + options, selection._replace(to_run=tests)
        elif selection:
            arguments.append(doctest_options.by_name(selection.to_run))
        if is_at_prompt(context):  # where it stops at a failed assertion by itself
            return CommandAdditions(arguments, {})
        stream = DoctestStream(RankEventWriter(context.send, catalogue, selection), doctest_options.selection_of(own))
        return CommandAdditions([*arguments, "--dt-no-breaks=true", *_reporting(own, stream.feed, context)], {})

    def heading(self, name: str) -> str:
        return rf"\n(?:TEST CASE:  |  ){re.escape(name)}\n"

    def listed(self, context: RankContext) -> list[str]:
        own = context.job["argv"][1:]
        xml: list[bytes] = []
        with suppress(FileNotFoundError), open(context.report, "rb") as file:
            DoctestOutput(xml.append, lambda _: None).feed(file.read())
        if b"</doctest>\n" not in xml:  # it was cut short
            return []
        may_skip = not doctest_options.is_on(own, "no-skip")
        catalogue = Catalogue(
            DeclaredTest(
                case.get("name"),
                case.get("filename"),
                case.number("line"),
                case.get("testsuite"),
                is_skipped=may_skip and case.get("skipped") == "true",
            )
            for case in elements_of(b"".join(xml), "TestCase")
        )
        catalogue.save(context.job)
        return doctest_options.within_range(catalogue, own)


def _reporting(own: Sequence[str], on_xml: Reader, context: RankContext) -> list[str]:
    """The options that add our reporter to the user's, and to those that `main` sets."""
    reporters = doctest_options.items(own, "reporters") or ["console"]
    is_quiet = doctest_options.is_on(own, "quiet")
    show = (lambda _: None) if is_quiet else output_to(doctest_options.value(own, "out"), context)

    def read_xml(data: bytes) -> None:
        if "xml" in reporters:
            show(data)
        on_xml(data)

    pipe = pipe_to(DoctestOutput(read_xml, show).feed, context)
    return [f"--dt-reporters={doctest_options.join([*reporters, 'xml'])}", f"--dt-out={pipe}"]
