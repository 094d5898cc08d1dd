"""waives.txt: the tests that upstream's CI skips, everywhere or on one platform."""

import re
from collections.abc import Iterable, Sequence

from gpumatrix.tensorrt_llm.ci.entries import ListEntry, Waive, is_within, read_entry

WAIVES_FILE = "tests/integration/test_lists/waives.txt"
_PLATFORM = re.compile(r"(?:full:([^/\s]+)/)?(.*)")


class Waives:
    """The lines of waives.txt that hold on some machine."""

    def __init__(self, lines: Iterable[ListEntry]) -> None:
        self._by_id = {line.id: line for line in lines}
        # A folder, or an id with options, waives only that very entry. These reach into any entry.
        self._of_unit_tests = {
            test: line.waive
            for test, line in self._by_id.items()
            if line.waive and line.is_unit and re.fullmatch(r"\S+\.py(::.*)?", test)
        }

    def minutes_of(self, entry: ListEntry) -> float | None:
        return self._by_id.get(entry.id, entry).minutes or entry.minutes

    def skips(self, entry: ListEntry) -> bool:
        waive = self._of_whole(entry)
        return waive is not None and waive.action == "skip"

    def waivers_for(self, entries: Sequence[ListEntry]) -> list[dict[str, str]]:
        """Returns the manifest's waivers for the launch that runs these entries."""
        whole = {entry.id: waive for entry in entries if (waive := self._of_whole(entry))}
        if len(whole) == len(entries) and all(waive.action == "skip" for waive in whole.values()):
            return [{"action": "skip", "reason": "; ".join(f"{test}: {each.reason}" for test, each in whole.items())}]
        # An xfail names its tests, since one for the whole launch would also excuse an entry that runs none.
        by_glob = {"*" if entries[0].is_unit else test: waive for test, waive in whole.items()}
        for path in entries[0].paths:
            for test, waive in self._of_unit_tests.items():
                if is_within(test, path):
                    by_glob |= dict.fromkeys(_globs_within(test), waive)
        return [{"test": glob, **waive._asdict()} for glob, waive in by_glob.items()]

    def _of_whole(self, entry: ListEntry) -> Waive | None:
        exact, paths = entry.waive or self._by_id.get(entry.id, entry).waive, entry.paths
        if exact or not paths:
            return exact
        covering = (waive for test, waive in self._of_unit_tests.items() if all(is_within(p, test) for p in paths))
        return next(covering, None)


def _globs_within(test: str) -> list[str]:
    if "::" not in test:
        return [f"{test}::*"]
    return [test] if test.endswith("]") else [test, f"{test}[*", f"{test}::*"]


class WaivesFile:
    def __init__(self, text: str) -> None:
        self.problems: list[str] = []
        self._lines: list[tuple[str, ListEntry]] = []  # each with its platform, or ""
        self._by_platforms: dict[frozenset[str], Waives] = {}
        for number, line in enumerate(text.split("\n"), 1):
            if not (content := line.partition("#")[0].strip()):
                continue
            platform, rest = _PLATFORM.findall(content)[0]
            try:
                self._lines.append((platform, read_entry(rest, f"waives.txt:{number}")))
            except ValueError as error:
                self.problems.append(f"{WAIVES_FILE}:{number} cannot be read, and waives nothing: {error}")

    @property
    def sms(self) -> list[str]:
        """The SMs that have waives of their own."""
        return sorted({platform[2:] for platform, _ in self._lines if re.fullmatch(r"sm[1-9]\d{1,2}", platform)})

    def on(self, platforms: frozenset[str]) -> Waives:
        """Returns the waives of these platforms. Each is a stage's name up to its first hyphen, or smNN."""
        if platforms not in self._by_platforms:
            holding = (line for platform, line in self._lines if not platform or platform in platforms)
            self._by_platforms[platforms] = Waives(holding)
        return self._by_platforms[platforms]
