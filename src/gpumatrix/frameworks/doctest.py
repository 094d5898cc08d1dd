"""doctest, the C++ framework, with its extension for MPI."""

from itertools import product

from gpumatrix.frameworks.base import Framework, Invocation, RankCommand
from gpumatrix.frameworks.globs import intersection, skip_patterns
from gpumatrix.supervisor.frameworks.doctest import command_line

_NO_TEST = "(no test matches both filters)"  # an empty filter would select all


class Doctest(Framework):
    name = "doctest"
    signature = rb"doctest version is "
    folder = "build"
    keys = frozenset({"filter"})
    selects_from_list = True
    tells_its_tests = False
    can_be_silenced = True
    writes_report = False
    own_functions = r"doctest::"
    if_unheard = (
        "If its tests did run, gpumatrix could not follow them: `main` must pass its arguments to doctest::Context, "
        "set `out` or `quiet` only before that, and not call setCout."
    )

    def start(self, invocation: Invocation) -> RankCommand:
        words = list(invocation.arguments)
        if invocation.filter:
            own = command_line.join(command_line.items(words, "test-case"))
            selection = f"--dt-test-case={self.narrow(own, invocation.filter)}"
            words = [*command_line.without(words, "test-case"), selection]
        return RankCommand([invocation.program, *words], skip=skip_patterns(invocation.skipped))

    def narrow(self, own: str | None, wanted: str) -> str:
        if not own:
            return command_line.join(_globs(wanted))
        both: set[str] = set()
        for first, second in product(_globs(own), _globs(wanted)):
            both |= intersection(first, second) | intersection(first.lower(), second.lower())  # doctest ignores case
        return command_line.join(sorted(both)) or _NO_TEST

    def may_have(self, own_filter: str | None, glob: str) -> bool:
        return True


def _globs(text: str) -> list[str]:
    """The globs of a filter. Reports put a test's suite before its name, and such a name must select its test."""
    globs = command_line.split(text)
    if ", " in text:  # more likely a name than a list
        globs.append(text)
    globs += [f"  {glob}" for glob in globs if glob.startswith("Scenario: ")]  # as doctest itself has it
    without_suite = [glob.partition("::")[2] for glob in globs]
    return list(dict.fromkeys([*globs, *(glob for glob in without_suite if glob.strip("*?"))]))
