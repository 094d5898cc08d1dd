"""gtest's own stream, line by line, to events."""

from urllib.parse import quote

import pytest

from gpumatrix.supervisor.frameworks.gtest_stream import MOST_PROBLEMS, GtestStream

SOURCE = {1: "EXPECT_EQ(a, b);", 2: 'GTEST_SKIP() << "Expected: two GPUs";', 3: "ASSERT_PRED_FORMAT2(Near, a, b);"}
EQUALITY = "Expected equality of these values:\n  a\n  b"


def message(text, line=1):
    return f"event=TestPartResult&file=t.cpp&line={line}&message={quote(text)}"


def one_test(name, *messages):
    ending = f"event=TestEnd&passed={int(not messages)}&elapsed_time=1500ms"
    return [f"event=TestStart&name={name}", *messages, ending]


def events_of(*lines, passed):
    """Of a program with the one suite S."""
    lines = ["gtest_streaming_protocol_version=1.0", "event=TestProgramStart", "event=TestCaseStart&name=S", *lines]
    lines += [f"event=TestCaseEnd&passed={int(passed)}", f"event=TestProgramEnd&passed={int(passed)}"]
    stream = GtestStream(lambda file, line: SOURCE.get(line, ""))
    return [event for line in lines for event in stream.feed(line.encode())]


def only(kind, events, *keys):
    return [tuple(event[key] for key in keys) for event in events if event["event"] == kind]


def test_a_test_that_passes():
    assert events_of(*one_test("a"), passed=True) == [
        {"event": "tests-started"},
        {"event": "setting-up", "suite": "S", "name": "S.SetUpTestSuite"},
        {"event": "test-started", "test": "S.a"},
        {"event": "test-ended", "test": "S.a", "outcome": "passed", "seconds": 1.5, "message": ""},
        {"event": "tests-ended"},
    ]


@pytest.mark.parametrize(("text", "line"), [(EQUALITY, 1), ("a & b = 100% apart", 3), ("Failed", 99)])
def test_a_failure_is_told_before_its_test_ends_by_its_words_or_its_macro(text, line):
    *_, problem, ending, _ = events_of(*one_test("a", message(text, line)), passed=False)
    place = {"file": "t.cpp", "line": line}
    assert problem == {"event": "problem", "cause": "assertion", "test": "S.a", "message": text, **place}
    assert ending["outcome"] == "failed"


@pytest.mark.parametrize(("text", "line"), [("needs two GPUs", 99), ("Expected: two GPUs", 2)])
def test_a_skip_is_no_problem(text, line):
    events = events_of(*one_test("a", message(text, line)), passed=True)
    assert only("test-ended", events, "outcome", "message") == [("skipped", text)]
    assert not only("problem", events, "test")


def test_a_skip_that_reads_like_a_failure_is_acquitted_by_its_suite():
    events = events_of(*one_test("a", message("Expected: two GPUs", 99)), passed=True)
    assert only("problem", events, "test") == only("problem-withdrawn", events, "test") == [("S.a",)]


def test_a_failure_that_reads_like_a_skip_is_blamed_by_its_suite():
    events = events_of(*one_test("a", message("my own words", 99)), *one_test("b"), passed=False)
    assert only("problem", events, "test", "message") == [("S.a", "my own words")]


def test_a_failure_outside_any_test_is_named_by_its_step():
    events = events_of(message(EQUALITY), *one_test("a"), message(EQUALITY), passed=False)
    assert only("problem", events, "test") == [("S.SetUpTestSuite",), ("S.TearDownTestSuite",)]
    silent = events_of(*one_test("a"), passed=False)
    assert only("problem", silent, "test") == [("S (set-up or teardown)",)]


def test_a_flood_of_failures_is_cut_short():
    events = events_of(*one_test("a", *[message(EQUALITY)] * 100), passed=False)
    assert len(only("problem", events, "test")) == MOST_PROBLEMS


def test_a_forked_child_does_not_end_a_test_twice():
    lines = one_test("a")
    assert only("test-ended", events_of(*lines, lines[-1], passed=True), "test") == [("S.a",)]


def test_bytes_that_are_no_text_stay_visible():
    events = events_of(*one_test("a", message("Failed\n") + "%FF%"), passed=False)
    assert only("problem", events, "message") == [("Failed\n\\xff%",)]
