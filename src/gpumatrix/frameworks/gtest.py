"""GoogleTest."""

from gpumatrix.frameworks.base import Call, Framework, Start
from gpumatrix.frameworks.gtest_filter import may_select, narrow_gtest_filter


class Gtest(Framework):
    name = "gtest"
    folder = "build"
    keys = frozenset({"filter"})
    selectors = ("GTEST_*", "TEST_TOTAL_SHARDS", "TEST_SHARD_*", "TESTBRIDGE_TEST_ONLY", "XML_OUTPUT_FILE")
    seed_variables = ("GTEST_RANDOM_SEED",)
    one_report_suffices = True
    tells_its_tests = False
    reports_waived_tests = False  # its filter leaves them out
    own_functions = r"testing::|RUN_ALL_TESTS"

    def start(self, call: Call) -> Start:
        selected = call.filter
        if call.skipped:
            selected = self.narrow(selected, "-" + ":".join(call.skipped))
        options = [f"--gtest_filter={selected}"] if selected else []
        return Start([call.program, *options, *call.arguments])

    def narrow(self, own: str | None, wanted: str) -> str:
        return narrow_gtest_filter(own or "*", wanted)

    def suite_of(self, test: str) -> str:
        return test.partition(".")[0]

    def may_have(self, own_filter: str | None, glob: str) -> bool:
        return may_select(own_filter or "*", glob)
