"""GoogleTest."""

import re

from gpumatrix.frameworks.base import Comparison, Framework, Invocation, Operand, RankCommand
from gpumatrix.frameworks.gtest_filter import may_select, narrow_gtest_filter

_OPERAND = r"\n  (.*)(?:\n    Which is: (.*))?"  # a literal has no second line
_EQUALITY = re.compile(f"Expected equality of these values:{_OPERAND}{_OPERAND}")
_MATCH = re.compile(r"Value of: (.*)\nExpected: is equal to (.*)\n  Actual: (.*)")
_EXPECTATION = re.compile(r"^ *(Expected(?!: \()|Value of|Error msg|Death test):.*", re.MULTILINE)


class Gtest(Framework):
    name = "gtest"
    help_mark = "This program contains tests written using Google Test"
    signature = help_mark.encode()
    folder = "build"
    keys = frozenset({"filter"})
    selectors = ("GTEST_*", "TEST_TOTAL_SHARDS", "TEST_SHARD_*", "TESTBRIDGE_TEST_ONLY", "XML_OUTPUT_FILE")
    seed_variables = ("GTEST_RANDOM_SEED",)
    one_report_suffices = True
    tells_its_tests = False
    reports_waived_tests = False  # its filter leaves them out
    own_functions = r"testing::|RUN_ALL_TESTS"

    def start(self, invocation: Invocation) -> RankCommand:
        selected = invocation.filter
        if invocation.skipped:
            selected = self.narrow(selected, "-" + ":".join(invocation.skipped))
        options = [f"--gtest_filter={selected}"] if selected else []
        return RankCommand([invocation.program, *options, *invocation.arguments])

    def narrow(self, own: str | None, wanted: str) -> str:
        return narrow_gtest_filter(own or "*", wanted)

    def suite_of(self, test: str) -> str:
        return test.partition(".")[0]

    def may_have(self, own_filter: str | None, glob: str) -> bool:
        return may_select(own_filter or "*", glob)

    def comparisons(self, text: str) -> tuple[list[Comparison], str]:
        found = [
            (Operand(left, left_value or left), Operand(right, right_value or right))
            for left, left_value, right, right_value in _EQUALITY.findall(text)
        ]
        found += [(Operand(code, value), Operand(wanted, wanted)) for code, wanted, value in _MATCH.findall(text)]
        return found, _EXPECTATION.sub("", _EQUALITY.sub("", text))
