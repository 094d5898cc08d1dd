"""What the first release wrote still opens, whole."""

import json
from dataclasses import asdict, replace

import pytest
from harness import FIXTURES

from gpumatrix.manifest import read_manifest
from gpumatrix.manifest.tables import Suite
from gpumatrix.matrix import Selection, Session, expand
from gpumatrix.reports import html, junit
from gpumatrix.repro.targets import upgraded
from gpumatrix.results import FailedStep, dump_record, load_record

RELEASE = FIXTURES / "first_release"
SESSIONS = ["crash", "exit", "green-llama", "stranded", "unbuilt", "unprepared"]


def record(session):
    return load_record((RELEASE / f"records/{session}.json").read_bytes(), session)


def without_additions(now, then):
    """`now`, less the keys that `then` does not have."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {key: without_additions(now[key], then[key]) for key in then if key in now}
    if isinstance(then, list) and isinstance(now, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


@pytest.mark.parametrize("session", SESSIONS)
def test_a_record_opens_whole(session):
    opened = record(session)
    assert json.loads(dump_record(opened)) == json.loads((RELEASE / f"records/{session}.json").read_text())
    assert session in html.render([opened]) and session in junit.render([opened])


def test_what_a_record_said_in_words_becomes_fields():
    assert upgraded(record("green-llama")).axes == {"family": "llama"}
    assert upgraded(record("stranded")).toolchain == "pinned"
    first_failures = [upgraded(record(name)).launches[0].failures[0] for name in ("crash", "exit", "stranded")]
    assert [failure.exit_status for failure in first_failures] == [-11, 7, None]
    assert [upgraded(record(name)).failed_step for name in ("unbuilt", "unprepared", "exit")] == [
        FailedStep("build", "the build failed with status 2", "main.cpp:3:1: error: expected a semicolon"),
        FailedStep("prepare", "prepare step 'weights' failed with status 1", "ValueError: no such model"),
        None,
    ]


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("died of signal 35", -35),
        ("the xdist worker died of SIGUSR1 in the middle of the test", -10),
        ("stopped after 1 of its 3 tests, with status 0", 0),
        ("called MPI_Abort between tests, after Signals.HandlesSIGTERM", None),
    ],
)
def test_every_wording_of_an_ending_is_understood(message, status):
    old = record("crash")
    old.launches[0].failures[0].message = message
    assert upgraded(old).launches[0].failures[0].exit_status == status


def test_a_manifest_with_every_key_is_planned_as_it_was(gpumatrix):
    result = gpumatrix("plan", "--json", "--waivers", "waivers.toml", cwd=RELEASE / "every_key")
    then = json.loads((RELEASE / "every_key/plan.json").read_text())
    assert without_additions(json.loads(result.stdout), then) == then


def test_the_keys_that_no_plan_shows_are_read_too():
    manifest = read_manifest(RELEASE / "every_key/gpumatrix.toml")
    container, engines = manifest.container, manifest.prepare["engines"]
    assert vars(container.mounts[0]) == {"from_": "{cache}/data", "to": "/data", "writable": True}
    assert (container.ipc, container.source_at, container.ulimits) == ("host", "/code", {"memlock": -1})
    assert (manifest.image.target, manifest.image.build_args) == ("test", {"FLAVOUR": "small"})
    assert (engines.ranks, engines.gpus, engines.timeout, manifest.build.timeout) == (2, 2, 600, 900)
    assert manifest.transports["ucx"].built == ("libucx_wrapper.so",)


def test_its_own_manifest_has_its_sessions():
    names = [session.name for session in expand(read_manifest(RELEASE / "reference.toml"))]
    assert len(names) == 68 and "disagg-90-ucx" in names


def test_the_three_axes_are_still_fields_beside_any_others():
    session = Session.at("s", {"sm": "90", "family": "gpt", "config": "debug"}, Suite())
    assert (session.name, asdict(session)["sm"], session.transport) == ("s-90-gpt-debug", "90", None)
    assert replace(session, sm=None).axes == {"family": "gpt", "config": "debug"}
    selection = Selection(["s-*"], ["90"], [], ["gpt"], axes={"config": ["debug"]})
    assert replace(selection, sm=()).narrowed_axes == {"family": ["gpt"], "config": ["debug"]}
