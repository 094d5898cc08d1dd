"""Takes a test's command apart: `env A=1 mpiexec -n 4 program argument`."""

import re
from dataclasses import dataclass, replace
from posixpath import basename, join

from gpumatrix.ctest.tests import CtestTest, Variables
from gpumatrix.manifest.tables import MAX_RANKS
from gpumatrix.supervisor.probes.ctest_probe import LAUNCHER, PLAIN

AS_IS = "gpumatrix-as-is"  # the label of a test that is to be started exactly as CTest would
_LAUNCHERS = re.compile(r"(mpiexec|mpirun|orterun|prterun)([._]\w+)?|srun|jsrun|aprun|flux")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
# mpiexec's options, without their dashes. A test with any other is started as it is.
_COUNTS = {"n", "np", "c"}
_FOLDERS = {"wdir", "wd"}
_VARIABLES = {"env", "genv"}
_HOSTS = {"H", "host", "hosts"}
_OURS = {"oversubscribe", "allow-run-as-root"}  # every launch has them
_PASSED_ON = {  # with the number of their values
    **dict.fromkeys(["use-hwthread-cpus", "report-bindings", "q", "quiet"], 0),
    **dict.fromkeys(["bind-to", "map-by", "rank-by", "ppn"], 1),
    **dict.fromkeys(["mca", "gmca", "omca", "prtemca", "pmixmca"], 2),
}
_THIS_HOST = re.compile(r"((localhost|127\.0\.0\.1)(:\d+)?,?)+")


@dataclass(frozen=True)
class TestCommand:
    words: tuple[str, ...]  # what each rank runs
    cwd: str
    env: Variables
    ranks: int | None = None  # None: it is started directly
    mpirun_args: tuple[str, ...] = ()
    kind: str = PLAIN  # of its program
    path: str | None = None  # of its program, where that exists
    hides_signals: bool = False  # CTest sees an exit status where the program dies of a signal
    why_as_is: str | None = None  # although it starts ranks


class _NotFollowed(Exception):
    """gpumatrix cannot start the same ranks."""


def command_of(test: CtestTest) -> TestCommand:
    whole = TestCommand(tuple(test.command), test.cwd, test.env, hides_signals=test.is_behind_script)
    if AS_IS in test.labels or not whole.words:
        return replace(whole, path=next(iter(whole.words), None))
    try:
        command = _without_env(whole)
        if _LAUNCHERS.fullmatch(basename(command.words[0])) or _kind(test, command) == LAUNCHER:
            command = _without_env(_without_launcher(test, command))
    except _NotFollowed as reason:
        return replace(whole, path=whole.words[0], why_as_is=str(reason))
    program = test.programs.get(command.words[0])
    is_found_elsewhere = "/" not in command.words[0] and "PATH" in command.env
    is_moved = not command.words[0].startswith("/") and command.cwd != test.cwd
    if program is None or is_found_elsewhere or is_moved:
        return command
    return replace(command, words=(program.path, *command.words[1:]), kind=program.kind, path=program.path)


def _kind(test: CtestTest, command: TestCommand) -> str | None:
    program = test.programs.get(command.words[0])
    return program and program.kind


def _without_env(command: TestCommand) -> TestCommand:
    """Takes `env` or `cmake -E env` off the command, unless it has options that do more than set variables."""
    name, *rest = command.words
    is_cmake = basename(name) == "cmake" and rest[:2] == ["-E", "env"]
    if not is_cmake and basename(name) != "env":
        return command
    words, env = rest[2:] if is_cmake else rest, dict(command.env)
    while words and (_ASSIGNMENT.match(words[0]) or words[0].startswith("--unset=")):
        variable, _, value = words.pop(0).partition("=")
        env |= {value: None} if variable == "--unset" else {variable: value}
    if words[:1] == ["--"]:
        del words[0]
    if not words or words[0].startswith("-"):
        return command
    return _without_env(replace(command, words=tuple(words), env=env, hides_signals=command.hides_signals or is_cmake))


def _without_launcher(test: CtestTest, command: TestCommand) -> TestCommand:
    launcher, *words = command.words
    if _kind(test, command) != LAUNCHER:
        raise _NotFollowed(f"{launcher} is not the environment's mpirun")
    if ":" in words:
        raise _NotFollowed("it starts several programs as one job")
    while words and words[0].startswith("-"):
        try:
            command = _with_option(command, words)
        except (IndexError, ValueError):
            raise _NotFollowed("an option of mpiexec lacks its value") from None
    if not words or not 1 <= (command.ranks or 0) <= MAX_RANKS:
        raise _NotFollowed(f"it names no program, or no number of ranks from 1 to {MAX_RANKS}")
    return replace(command, words=tuple(words), hides_signals=True)


def _with_option(command: TestCommand, words: list[str]) -> TestCommand:
    """Takes one option and its values from the words."""
    option = words.pop(0)
    name = option.lstrip("-")
    if name in _COUNTS:
        return replace(command, ranks=int(words.pop(0)))
    if name in _FOLDERS:
        return replace(command, cwd=join(command.cwd, words.pop(0)))
    if name in _VARIABLES or name == "x":
        variable, has_value, value = words.pop(0).partition("=")
        if name == "x" and not has_value:  # on one host every variable reaches the ranks
            return command
        return replace(command, env=command.env | {variable: value if has_value else words.pop(0)})
    if name in _PASSED_ON:
        values = [words.pop(0) for _ in range(_PASSED_ON[name])]
        return replace(command, mpirun_args=(*command.mpirun_args, option, *values))
    if name in _OURS or (name in _HOSTS and _THIS_HOST.fullmatch(words.pop(0))):
        return command
    raise _NotFollowed(f"gpumatrix does not know what {option} does to its ranks")
