"""Catch2, in versions 2 and 3."""

import re

from gpumatrix.frameworks.base import Framework, Invocation, RankCommand
from gpumatrix.frameworks.globs import skip_patterns
from gpumatrix.supervisor.frameworks.catch2 import command_line, test_spec
from gpumatrix.supervisor.frameworks.catch2.command_line import SPEC

_PUNCTUATION = re.compile(r'[,"\\\[]|^~|^exclude:')
_ONLY_TAGS = re.compile(r"([\s,~]*\[[^\]]*\])+")


class Catch2(Framework):
    name = "catch2"
    signature = rb"A Catch2? test executable"  # its answer to --libidentify
    folder = "build"
    keys = frozenset({"filter"})
    selectors = ("BAZEL_TEST", "TEST_RANDOM_SEED", "TEST_TOTAL_SHARDS", "TEST_SHARD_*", "TESTBRIDGE_TEST_ONLY")
    selects_from_list = True
    tells_its_tests = False
    can_be_silenced = True
    writes_report = False
    failure_statuses = range(1, 256)  # 42, or the number of failed assertions
    empty_statuses = (0, 2, 3)  # the last two with --warn
    skip_statuses = (2, 4)
    listing_statuses = range(256)  # version 2 ends with the number of tests
    own_functions = r"Catch::"
    if_unheard = (
        "If its tests did run, gpumatrix could not follow them: `main` must pass its arguments to Catch::Session, "
        "and set a reporter or its output only before that."
    )

    def start(self, invocation: Invocation) -> RankCommand:
        words = list(invocation.arguments)
        if invocation.filter:
            arguments = command_line.parse(words)
            own = test_spec.joined(command_line.values(arguments, SPEC))
            words = [test_spec.intersection(own, invocation.filter), *command_line.without(arguments, SPEC)]
        return RankCommand([invocation.program, *words], skip=skip_patterns(invocation.skipped))

    def narrow(self, own: str | None, wanted: str) -> str:
        """A name that is copied from a report selects its test, whatever its punctuation would mean in a spec."""
        if _PUNCTUATION.search(wanted) and not _ONLY_TAGS.fullmatch(wanted):
            wanted = f"{test_spec.joined([wanted])},{test_spec.exactly(wanted)}"
        return test_spec.intersection(own, wanted)

    def may_have(self, own_filter: str | None, glob: str) -> bool:
        return True
