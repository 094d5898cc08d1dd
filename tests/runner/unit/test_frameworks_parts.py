"""The filters of unittest, Catch2 and doctest, and the reading of their XML."""

import re

import pytest

from gpumatrix.frameworks import FRAMEWORKS
from gpumatrix.frameworks.base import Invocation
from gpumatrix.plan.shards import WorkQueue
from gpumatrix.supervisor.frameworks import catch2_arguments, doctest_options
from gpumatrix.supervisor.frameworks.catch2_arguments import specs_for
from gpumatrix.supervisor.frameworks.doctest_stream import DoctestOutput, DoctestStream
from gpumatrix.supervisor.frameworks.xml_listener import Catalogue, DeclaredTest
from gpumatrix.supervisor.frameworks.xml_stream import RankEventWriter

NAMES = ["io.Read.test_small", "io.Read.test_large", "halo.Ring.test_small"]


@pytest.mark.parametrize(
    ("own", "wanted", "selected"),
    [
        (None, "small", [0, 2]),
        (None, "io.*", [0, 1]),
        (None, "Read*", []),
        (None, "Read and not large", [0]),
        ("large or halo", "small or io", [1, 2]),
        ("not halo", "*small", [0]),
    ],
)
def test_unittests_filters(own, wanted, selected):
    unittest = FRAMEWORKS["unittest"]
    (dropping,) = unittest.start(Invocation("/tests", filter=unittest.narrow(own, wanted))).skip
    assert [place for place, name in enumerate(NAMES) if not re.fullmatch(dropping, name)] == selected


@pytest.mark.parametrize(
    ("own", "wanted", "spec"),
    [
        ("[a],[b]", "x*", '[a]"x*",[b]"x*"'),
        ("~[slow]", "x", '~[slow]~[.]"x"'),
        (None, "[a]~[b]", "[a]~[b]"),
        (None, "-x", '"-x"'),
        (None, "a, b", r'"a","b","a\, b"'),
    ],
)
def test_catch2s_filters(own, wanted, spec):
    assert FRAMEWORKS["catch2"].narrow(own, wanted) == spec


def test_a_part_of_catch2_lets_in_no_hidden_test_and_is_never_empty():
    catalogue = Catalogue([DeclaredTest("a", "f", 1)])
    assert specs_for(["a"], catalogue, catch2_arguments.explicit(""), True) == ['"a"~[.]']
    assert specs_for([], catalogue, "", True) == ['"*"~*']


def test_few_globs_select_exactly_a_part_of_many_catch2_tests():
    tests = [f"{'Halo' if number % 3 else 'io,'} {number * 7919 % 100_003}" for number in range(20_000)]
    catalogue = Catalogue(DeclaredTest(test, "f", 1) for test in tests)
    part = WorkQueue(tests, {}, 100, 2).take([0])
    specs = [spec.strip('"').replace("\\", "").lower() for spec in specs_for(part, catalogue, "", True)]
    starts = tuple(spec[:-1] for spec in specs if spec.endswith("*"))
    assert [test for test in tests if test.lower().startswith(starts) or test.lower() in specs] == part
    assert len(specs) < 300 and 9500 < len(part) < 10_500


def test_doctests_filter_narrows_the_one_in_the_arguments():
    start = FRAMEWORKS["doctest"].start(Invocation("tests", ["-tc=halo*", "--success"], filter="*ring"))
    assert start.argv == ["tests", "--success", "--dt-test-case=halo*ring"]


def test_doctests_range_counts_only_the_tests_that_run():
    catalogue = Catalogue(DeclaredTest(name, "f", line, is_skipped=name == "b") for line, name in enumerate("abcda"))
    assert doctest_options.within_range(catalogue, ["--first=2", "-l=3"]) == ["c", "d"]
    narrowing = doctest_options.narrowing(["d", "a (2)"], catalogue, [], barred=())
    assert narrowing.options == ["--dt-test-case-exclude=c", "--dt-first=2", "--dt-last=3"]


MIXED = """[doctest] doctest version is "2.4.11"
<?xml version="1.0" encoding="UTF-8"?>
<doctest binary="tests">
  <Options order_by="file"/>
  <TestSuite>
    <TestCase name="é > two
lines" filename="a.cpp" line="3">
a.cpp:4: ERROR: <b> is NOT correct!
</TestCase>
\x1b[0m      <Expression success="false" type="CHECK" filename="a.cpp" line="4">
        <Original>
          x &lt; y
        </Original>
        <Expanded>
          2 &lt; 1
        </Expanded>
      </Expression>
      <OverallResultsAsserts successes="0" failures="1" {result}/>
    </TestCase>
  </TestSuite>
  <OverallResultsTestCases successes="0" failures="{failures}"/>
</doctest>
"""


def follow(text):
    """Byte by byte, as a pipe may deliver it."""
    events, shown = [], []
    stream = DoctestStream(RankEventWriter(events.append, Catalogue(), None), lambda _: True)
    output = DoctestOutput(lambda line: [stream.feed(bytes([byte])) for byte in line], shown.append)
    for byte in text.encode():
        output.feed(bytes([byte]))
    return events, b"".join(shown).decode()


def test_doctests_xml_is_parted_from_its_console():
    events, shown = follow(MIXED.format(result='test_case_success="false"', failures=1))
    kinds = ["tests-started", "test-started", "problem", "test-ended", "tests-ended"]
    assert [event["event"] for event in events] == kinds
    assert (events[2]["test"], events[2]["message"]) == ("é > two\nlines", "CHECK( x < y ) with values: 2 < 1")
    assert shown == '[doctest] doctest version is "2.4.11"\na.cpp:4: ERROR: <b> is NOT correct!\n</TestCase>\n'


def test_expected_failures_are_taken_back_when_the_test_ends():
    events, _ = follow(MIXED.format(result='test_case_success="true" expected_failures="1"', failures=0))
    assert [event.get("outcome", event["event"]) for event in events[2:5]] == [
        "problem",
        "problem-withdrawn",
        "xfailed",
    ]


def test_a_summary_that_contradicts_the_tests_is_a_failure():
    events, _ = follow(MIXED.format(result='test_case_success="true"', failures=1))
    assert (events[-2]["event"], events[-2]["test"]) == ("problem", None)


def test_a_run_without_its_summary_has_not_ended():
    text = MIXED.format(result='test_case_success="true"', failures=0)
    events, _ = follow(re.sub(r"  <OverallResultsTestCases.*\n", "", text))
    assert events[-1]["event"] == "test-ended"


@pytest.mark.parametrize(
    ("mark", "failures", "outcome"),
    [("", 0, "passed"), ("", 1, "failed"), (' may_fail="true"', 1, "xfailed"), (' should_fail="true"', 1, "xfailed")],
)
def test_doctest_before_2_4_7_does_not_say_whether_a_test_succeeded(mark, failures, outcome):
    check = '<Expression success="false" type="CHECK" filename="t.cpp" line="2"><Original>a</Original></Expression>'
    result = f'<OverallResultsAsserts successes="1" failures="{failures}"/>'
    xml = f'<doctest><Options/><TestSuite><TestCase name="t" filename="t.cpp" line="1"{mark}>{check * failures}{result}'
    events = []
    DoctestStream(RankEventWriter(events.append, Catalogue(), None), lambda _: True).feed(xml.encode())
    assert events[-1]["outcome"] == outcome
