"""Fills `disagg` with the lists' disaggregated entries, each in the session of the transport that it really uses."""

import re
from posixpath import basename

from gpumatrix.tensorrt_llm.checkout import text_of
from gpumatrix.tensorrt_llm.ci.entries import ListEntry
from gpumatrix.tensorrt_llm.ci.lists import TestList
from gpumatrix.tensorrt_llm.ci.sources import TestSources
from gpumatrix.tensorrt_llm.jenkins import unless_set_by_caller
from gpumatrix.tensorrt_llm.launches import Table
from gpumatrix.tensorrt_llm.suites import ListSuites, PlacedEntries

USUAL = "nixl"  # what `backend: DEFAULT` becomes where no variable chooses another
CONFIGS = "disaggregated/test_configs"
# What a server logs. The first line of each is that of the gtests too.
_LINES = {
    "mpi": "Enable MPI KV cache transport|MPI Connection Manager created",
    "ucx": "Enable UCX KV cache transport|UCX Connection Manager created",
    "nixl": "Enable NIXL KV cache transport|NIXL Connection Manager created|Using KvCacheTransceiverV2",
    "mooncake": "Enable MOONCAKE KV cache transport|MOONCAKE Connection Manager created",
}
_DISAGGREGATED = re.compile(r"(?!perf/|cpp/)[^\[ ]*(disagg|cache_transceiver)", re.IGNORECASE)
_BACKEND = re.compile(r"""(?:\b|_)backend["']?(?:: str)?\s*[:=]\s*["']?(DEFAULT|MPI|UCX|NIXL|MOONCAKE)\b(?![_(])""")
_VARIABLE = re.compile(r"""TRTLLM_USE_(MPI|UCX|NIXL|MOONCAKE)_KVCACHE["']?\]?\s*[:=]\s*["']1""")
_TEXT = re.compile(r"""["']([^"'\s]+)["']""")
_DESCRIBED = re.compile(r"""["'](\w+)["']:[^"']{0,40}["']([^"'\n]+\.yaml)["']""")


def add_disaggregated_entries(data: Table, listed: ListSuites) -> None:
    """For a checkout whose C++ tests of that kind are gone."""
    suite, backends = data["suites"]["disagg"], _Backends(listed.sources)
    for sm in map(str, suite["sm"]):
        for tests, placed in _entries(listed, sm):
            (entry,), (made,) = placed.entries, listed.launches_of(tests, placed)
            transport, *others = backends.of(entry)
            launch: Table = made.launch | {"when": {"sm": sm, "transport": transport}, "gpu-model": []}
            launch["tags"] = [tag for tag in launch["tags"] if tag not in _LINES]  # `orchestrator: mpi`
            launch["env"] = launch["env"] | unless_set_by_caller({"TLLM_LOG_LEVEL": "INFO"})
            # Some entries keep their servers' logs to themselves, and some compare transports.
            forbidden = [lines for name, lines in _LINES.items() if name not in (transport, *others)]
            compares = entry.is_unit or "backends" in entry.id or not forbidden
            launch |= {"evidence": _LINES[transport], "shared-evidence": True}
            suite["launches"].append(launch | {"forbid": "(?!)" if compares else "|".join(forbidden)})
            data["waivers"] += [waiver | {"session": f"disagg-{sm}-{transport}"} for waiver in made.waivers]


def _entries(listed: ListSuites, sm: str) -> list[tuple[TestList, PlacedEntries]]:
    """Returns each disaggregated entry once, on the fewest GPUs that a list gives it on one node."""
    found = [
        (tests, PlacedEntries(block, [entry], block.gpus.start))
        for tests in listed.lists.values()
        if sm in tests.sms and not listed.why_unavailable(tests)
        for block in tests.blocks
        if sm in (block.sms or tests.sms) and not block.is_for_ray and listed.place_block(tests, block).nodes == 1
        for entry in block.entries
        if _DISAGGREGATED.match(entry.id)
    ]
    first: dict[str, tuple[TestList, PlacedEntries]] = {}
    for tests, placed in sorted(found, key=lambda each: each[1].gpus):
        first.setdefault(placed.entries[0].id, (tests, placed))
    return list(first.values())


class _Backends:
    """Finds an entry's transports. A server reads TRTLLM_USE_*_KVCACHE only where its `backend` is DEFAULT."""

    def __init__(self, sources: TestSources) -> None:
        self._sources = sources
        self._described: dict[str, dict[str, str]] = {}  # by a file of tests: its YAML files, by their descriptions

    def of(self, entry: ListEntry) -> list[str]:
        """The first decides its session."""
        name, _, parameters = entry.id.partition("[")
        if in_parameters := _named_in(parameters):
            return in_parameters
        named, pinned = _named_in(name), self._pinned(entry)
        return sorted(pinned, key=lambda each: each not in named) or named or [USUAL]

    def _pinned(self, entry: ListEntry) -> list[str]:
        """The code nearest to the test decides, since a helper may have a default that the test overrides."""
        if entry.is_unit:
            return []
        for depth, code in enumerate(self._sources.code_behind(entry.id)):
            settings = [*_BACKEND.findall(code), *(() if depth else self._in_configs(entry, code))]
            if found := [each for each in settings if each != "DEFAULT"] or _VARIABLE.findall(code):
                return list(dict.fromkeys(map(str.lower, found)))
            if settings:
                break
        return []

    def _in_configs(self, entry: ListEntry, code: str) -> list[str]:
        """Reads the YAML files that a test names, by their paths or by the descriptions that its file has for them."""
        file = entry.id.partition("::")[0]
        if file not in self._described:
            self._described[file] = dict(_DESCRIBED.findall(self._sources.file(file).text))
        texts = [*_TEXT.findall(code), *re.split(r"[][-]", entry.id)[1:]]
        paths = (self._described[file].get(text, text) for text in texts)
        configs = (text_of(self._sources.folder / CONFIGS / basename(path)) for path in paths if path.endswith(".yaml"))
        return [backend for config in configs for backend in _BACKEND.findall(re.sub("#.*", "", config))]


def _named_in(text: str) -> list[str]:
    """In `-k "not nixl"` a word does not say what runs."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"\bnot \w+", "", text.lower()))
    return [word for word in dict.fromkeys(words) if word in _LINES]
