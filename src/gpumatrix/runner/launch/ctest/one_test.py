"""Gets one of CTest's tests ready for a person's debugger."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gpumatrix.ctest import choosing, names, order
from gpumatrix.ctest.commands import command_of
from gpumatrix.ctest.tests import Test
from gpumatrix.errors import BuildFailed, UsageError, plural
from gpumatrix.runner.launch.context import LaunchContext
from gpumatrix.runner.launch.ctest.listing import NotListed
from gpumatrix.runner.launch.ctest.round import CtestRound


@asynccontextmanager
async def one_test(kit: LaunchContext, case: str | None) -> AsyncIterator[tuple[LaunchContext, str | None]]:
    """That of a report's case, or else the only one that the filter selects, between its set-up and its clean-up.

    Gives its kit, and the name that the case has in it.
    """
    fixtures = CtestRound(kit, kit.context.options.seed)
    async with fixtures.alone_in_the_tree():
        try:
            tests = await fixtures.list_tests()
        except NotListed as error:
            raise BuildFailed(f"{kit.label}: {error}") from None
        chosen = fixtures.choose(tests)
        test = (case and names.owner(case, {each.name: each for each in tests})) or _the_only(kit, list(chosen))
        ordered = order.in_order(choosing.with_fixtures(tests, {test: ()}))
        position = ordered.index(test)
        try:
            await fixtures.run_tests(dict.fromkeys(ordered[:position], ()))
            now = await fixtures.as_it_is_now(test)
            if now.obstacle:
                raise BuildFailed(f"{kit.label}: {test.name} cannot start: {now.obstacle}")
            member = fixtures.members.member(now, command_of(now), chosen.get(test, ()))
            inner = (case or "").removeprefix(test.name).removeprefix(names.SEPARATOR)
            yield kit.for_member(member), inner or None
        finally:
            await fixtures.run_tests(dict.fromkeys(ordered[position + 1 :], ()))


def _the_only(kit: LaunchContext, tests: list[Test]) -> Test:
    if len(tests) == 1:
        return tests[0]
    lines = "".join(f"\n  {test.name}" for test in tests[:20])
    raise UsageError(f"{kit.label} has {plural(len(tests), 'test')}; choose one with --filter '^NAME$'{lines}")
