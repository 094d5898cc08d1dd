"""The terminal as the listener for a run's events."""

from gpumatrix.progress import ActivityEnded, ActivityProgressed, ActivityStarted, Noted
from gpumatrix.reports.terminal import Terminal


def shown(capsys, *events):
    with Terminal() as terminal:
        for event in events:
            terminal(event)
    return [line.partition(" (")[0] for line in capsys.readouterr().out.splitlines()]


def test_what_several_sessions_note_is_said_once(capsys):
    assert shown(capsys, *[Noted("shared", once=True), Noted("own")] * 2) == ["shared", "own", "own"]


def test_activities_of_one_name_are_kept_apart_and_may_report_after_their_end(capsys):
    first, second = ActivityStarted("build"), ActivityStarted("build")
    events = [
        first,
        second,
        ActivityEnded(first, None),
        ActivityProgressed(first, "late"),
        ActivityEnded(second, "built"),
    ]
    assert shown(capsys, *events) == ["build: started", "build: started", "build: built"]
