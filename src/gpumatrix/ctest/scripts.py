"""Puts the program that a `cmake -P` script would start in the script's place, where that changes no verdict."""

from dataclasses import replace
from posixpath import basename

from gpumatrix.ctest import expressions
from gpumatrix.ctest.commands import AS_IS, TestCommand, command_of
from gpumatrix.ctest.tests import CtestTest
from gpumatrix.supervisor.probes.ctest_probe import FoundProgram
from gpumatrix.supervisor.probes.script_probe import ScriptAnswer


def script_place(test: CtestTest, command: TestCommand) -> int | None:
    """Returns the place of the word that names the script, if the command is `cmake -P` and to be followed."""
    if AS_IS in test.labels or command.ranks or not command.words or basename(command.words[0]) != "cmake":
        return None
    for place, word in enumerate(command.words):
        if word in ("-E", "--", "--build"):
            break
        if word.startswith("-P"):
            return place + 1 if word == "-P" else place
    return None


def behind_script(test: CtestTest, answer: ScriptAnswer) -> CtestTest:
    if not answer.get("command"):
        return replace(test, why_as_is=answer.get("why_not"))
    if why := _why_the_script_counts(test, answer["endings"]):
        return replace(test, why_as_is=why)
    passes_skip_on = any(given == own == test.skip_code for given, own, _ in answer["endings"])
    return replace(
        test,
        command=answer["command"],
        cwd=answer["cwd"],
        env=command_of(test).env | answer["env"],
        programs={word: FoundProgram(*program) for word, program in answer["programs"].items()},
        skip_code=test.skip_code if passes_skip_on else None,
        is_behind_script=True,
    )


def _why_the_script_counts(test: CtestTest, endings: list[tuple[int, int, str]]) -> str | None:
    """Says why a property would judge the program otherwise than the script."""
    for given, own, output in endings:
        if given != own == test.skip_code:
            return "its script ends with the SKIP_RETURN_CODE"
        forbidden = () if given and not test.pass_expressions else test.fail_expressions
        if output and expressions.search([*test.pass_expressions, *test.skip_expressions, *forbidden], output):
            return "a regular expression matches what its script prints"
    return None
