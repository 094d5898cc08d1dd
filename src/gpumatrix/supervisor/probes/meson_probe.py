"""Asks Meson for its tests, or builds what they depend on. It runs inside the environment.

`meson introspect --tests` leaves out should_fail, the test setups and what `env` adds to a variable. So this has
Meson's own Python, through `meson runpython`, ask the harness of `meson test` how it would start each test.
"""

from __future__ import annotations

import argparse
import inspect
import json
import os
import random
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, TypedDict

from .ctest_probe import FoundProgram, ProgramFinder

TESTS_FILE = "meson-private/meson_test_setup.dat"  # every build folder has one
_IMPORT = f"import sys; sys.path.insert(0, sys.argv[-2]); import {__name__} as probe"


class MesonSelection(TypedDict):
    folder: str
    arguments: list[str]  # of `meson test`


class MesonRequest(MesonSelection):
    launcher: str | None  # as in a ListingRequest
    signatures: dict[str, str]
    answer: str  # the file for the MesonListing


class MesonTest(TypedDict):
    name: str
    subproject: str | None
    suites: list[str]  # each is PROJECT or PROJECT:SUITE
    protocol: str
    command: list[str]  # with the setup's wrapper; empty if it cannot run on this machine
    programs: dict[str, FoundProgram]
    cwd: str
    env: dict[str, str | None]  # what differs from the launch's variables; None: it is unset
    timeout: float | None
    is_parallel: bool
    should_fail: bool
    expected_status: int
    is_interactive: bool  # as with a setup for gdb


class MesonListing(TypedDict):
    tests: list[MesonTest]  # those that the arguments and the setup select, by priority
    options: list[str]  # that the arguments have changed, each by its long name
    repeat: int


def _parse(mtest: Any, request: MesonSelection) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(prog="meson test", usage=argparse.SUPPRESS)
    mtest.add_arguments(parser)
    options, defaults = parser.parse_args(request["arguments"]), parser.parse_args([])
    given = [each for each in parser._actions if getattr(options, each.dest, 0) != getattr(defaults, each.dest, 0)]
    options.wd, options.logbase = request["folder"], None
    return options, [each.option_strings[-1] for each in given if each.option_strings]


def _described(harness: Any, test: Any, finder: ProgramFinder) -> MesonTest:
    takes_iteration = "iteration" in inspect.signature(harness.get_test_runner).parameters
    runner = harness.get_test_runner(test, 0) if takes_iteration else harness.get_test_runner(test)
    run, cwd = runner.runobj, test.workdir or harness.options.wd
    command = [*runner.cmd, *test.cmd_args, *runner.options.test_args] if runner.cmd else []
    changed = [name for name in sorted({*run.env, *os.environ}) if run.env.get(name) != os.environ.get(name)]
    return MesonTest(
        name=test.name,
        subproject=None if test.project_name == harness.build_data.project_name else test.project_name,
        suites=list(test.suite),
        protocol=str(test.protocol),
        command=command,
        programs=finder.programs_in(command, cwd),
        cwd=cwd,
        env={name: run.env.get(name) for name in changed},
        timeout=run.timeout,
        is_parallel=test.is_parallel and not harness.options.benchmark,
        should_fail=test.should_fail if hasattr(test, "should_fail") else test.expected_fail,  # renamed by Meson
        expected_status=getattr(test, "expected_exitcode", None) or 0,
        is_interactive=runner.options.gdb,
    )


def ask_harness() -> None:
    request: MesonRequest = json.loads(sys.argv[-1])
    mtest = import_module("mesonbuild.mtest")
    options, given = _parse(mtest, request)
    options.no_rebuild = True
    os.chdir(request["folder"])
    random.seed(os.environ.get("GPUMATRIX_SEED"))  # so that a rerun gets the same MALLOC_PERTURB_
    finder = ProgramFinder(request["launcher"], request["signatures"])
    try:
        harness = mtest.TestHarness(options)
        options.no_rebuild = False  # or one test that lacks its program would keep all from being listed
        tests = [_described(harness, test, finder) for test in harness.get_tests()]
    except mtest.MesonException as error:
        sys.exit(str(error))
    except (AttributeError, TypeError) as error:
        sys.exit(f"gpumatrix does not know this release of Meson ({error}); start `meson test` in a `command`")
    Path(request["answer"]).write_text(json.dumps(MesonListing(tests=tests, options=given, repeat=options.repeat)))


def build_dependencies() -> None:
    """Builds what `meson test` would build first for the selected tests, and nothing for the others."""
    selection: MesonSelection = json.loads(sys.argv[-1])
    mtest = import_module("mesonbuild.mtest")
    os.chdir(selection["folder"])
    try:
        options, _ = _parse(mtest, selection)
        options.no_rebuild = True
        harness = mtest.TestHarness(options)
        needed = {target for test in harness.get_tests() for target in test.depends}
    except (SystemExit, mtest.MesonException, AttributeError, TypeError):
        return  # the listing meets the same error, and fails only its own launch
    targets = json.loads(Path("meson-info/intro-targets.json").read_bytes())
    files = [os.path.relpath(file) for target in targets if target["id"] in needed for file in target["filename"]]
    if files:
        sys.stdout.flush()
        os.execvp("ninja", ["ninja", "--", *files])


def main() -> None:
    request: MesonRequest = json.loads(sys.argv[1])
    if not shutil.which("meson"):
        sys.exit('there is no meson on PATH; add conda = ["meson"] to [environment]')
    if not Path(request["folder"], TESTS_FILE).exists():
        sys.exit(f"`meson setup` has not made {request['folder']}")
    _in_mesons_python("ask_harness")


def build() -> None:
    if Path(json.loads(sys.argv[1])["folder"], TESTS_FILE).exists():  # otherwise the listing names the fault
        _in_mesons_python("build_dependencies")


def _in_mesons_python(function: str) -> None:
    library = str(Path(__file__).parents[3])
    command = ["meson", "runpython", "-c", f"{_IMPORT}; probe.{function}()", library, sys.argv[1]]
    sys.exit(subprocess.run(command, stdin=subprocess.DEVNULL).returncode)
