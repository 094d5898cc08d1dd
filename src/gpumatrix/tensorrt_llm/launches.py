"""Turns the entries of a list's block into a manifest's launches and waivers, on one node or several."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpumatrix.frameworks.globs import skip_patterns
from gpumatrix.manifest.placeholders import literal
from gpumatrix.manifest.tables import MAX_RANKS
from gpumatrix.store.paths import digest
from gpumatrix.tensorrt_llm.ci.entries import ListEntry
from gpumatrix.tensorrt_llm.ci.lists import Block
from gpumatrix.tensorrt_llm.ci.sources import DEFS, TestSources
from gpumatrix.tensorrt_llm.ci.unit_workers import read_workers
from gpumatrix.tensorrt_llm.ci.waives import Waives
from gpumatrix.tensorrt_llm.jenkins import DEFAULT_MINUTES, HUB_CACHE, entry_variables, has_hub_cache

Table = dict[str, Any]

PLUGIN_FOLDER = "{project}/docker/tensorrt-llm/plugin"
PLUGIN_ARGUMENTS = ("-p", "gpumatrix_trtllm", "--package-origin={build}/venv/package-origin")
UNIT_TEST_SECONDS = 2400  # upstream's limit for each test of a unittest/ entry
START_SECONDS = 300  # for importing TensorRT-LLM and collecting
COMPILE_SECONDS = 4 * 3600
LONGEST_SECONDS = 1e7
_FAMILIES = ("llama", "deepseek", "qwen", "gemma", "mistral", "mixtral", "nemotron", "kimi", "minimax", "glm", "gpt")
# These entries neither take fixed ports, nor choose GPUs by the host's numbers, nor end processes by name.
_SOCIABLE = re.compile(r"(accuracy|unittest)/(?!.*(disagg|serv|(?<![a-z])ray))")
_INSTALLS = re.compile(r"""pip3?(["'],\s*["']| )install""")
POOL_REUSE = "tests/test_common/session_reuse.py"
LAUNCHER = "tensorrt_llm/llmapi/trtllm-llmapi-launch"
NEVER_RUN = "launches on several nodes have never run with the real TensorRT-LLM"
_REPORT = "{out}/pytest.xml"
_ONLY_FOR_PYTEST = ("pytest", "filter", "test-timeout", "split", "isolated")


class LaunchAndWaivers(NamedTuple):
    launch: Table
    waivers: list[Table]  # without their session


class LaunchMaker:
    """Makes the launches of one checkout's entries."""

    def __init__(
        self, root: Path, models: Path | None, sources: TestSources, installs_ray: bool, durations: Mapping[str, float]
    ) -> None:
        self._sources, self._installs_ray = sources, installs_ray
        self._conftest = sources.file("conftest.py").text  # it tells which options it takes
        self._variables, self._needs = entry_variables(models), [HUB_CACHE] if has_hub_cache(models) else []
        self._workers, self._reuses_pools = read_workers(root), (root / POOL_REUSE).is_file()
        self._durations = durations

    def make(
        self, block: Block, entries: Sequence[ListEntry], gpus: int, waives: Waives, by_sm: Mapping[str, Waives]
    ) -> Iterator[LaunchAndWaivers]:
        """`by_sm` has all the waives that hold on GPUs of some SM."""
        groups = defaultdict(list)
        for entry in {entry.id: entry for entry in entries}.values():
            groups[self._process_of(entry)].append(entry)
        for group in groups.values():
            launch, everywhere = self._launch(block, group, gpus, [waives, *by_sm.values()]), waives.waivers_for(group)
            found = ((sm, waiver) for sm, own in by_sm.items() for waiver in own.waivers_for(group))
            waivers = [*everywhere, *(waiver | {"sm": sm} for sm, waiver in found if waiver not in everywhere)]
            yield LaunchAndWaivers(launch, [each | {"launch": launch["name"]} for each in waivers])

    def _process_of(self, entry: ListEntry) -> str:
        """Names the process that runs an entry. Those of a cpp/ file share one, as do those that share MPI pools."""
        if _compiles(entry) and not entry.is_isolated:
            return entry.id.partition("::")[0]
        if self._reuses_pools and _SOCIABLE.match(entry.id) and not (entry.is_unit or entry.is_isolated):
            return "::".join(entry.id.partition("[")[0].split("::")[:2])
        return entry.id

    def _launch(self, block: Block, group: list[ListEntry], gpus: int, waives: Sequence[Waives]) -> Table:
        first, is_ray = group[0], block.is_for_ray
        name = _name(first, self._process_of(first), block)
        launch = self._unit(first, gpus) if first.is_unit else self._integration(group, name)
        if is_ray and self._takes("--run-ray"):
            launch["args"].append("--run-ray")
        if _compiles(first):
            launch["targets"] = ["google-tests"]
        elif len(group) > 1:
            launch["split"] = min(len(group), MAX_RANKS)
        if all(self._durations.get(entry.id, 0) > 0 for entry in group):
            launch["expected-time"] = min(sum(self._durations[entry.id] for entry in group), LONGEST_SECONDS)
        if len(group) > 1:
            skipped = [entry for entry in group if any(each.skips(entry) for each in waives)]
            launch["args"] += [f"--may-be-gone={literal(entry.id)}" for entry in skipped]
        needs_host = any(map(self._needs_host, group))
        return launch | {
            "name": name,
            "gpus": gpus,
            "gpu-model": list(block.models),
            "gpu-memory": block.gpu_memory,
            "exclusive": needs_host,
            "isolated": not needs_host and (is_ray or not _SOCIABLE.match(first.id)),
            "accept-xfail": True,
            "tags": block.tags,
            "family": _families(group),
            "needs": [*self._needs, *(["ray"] if is_ray and self._installs_ray else [])],
            **_timeouts(group, [max(self._seconds(entry, each) for each in waives) for entry in group]),
        }

    def _needs_host(self, entry: ListEntry) -> bool:
        """No container keeps apart an entry that builds in the checkout, installs a package or measures speed."""
        if _compiles(entry) or entry.id.startswith("perf/"):
            return True
        return not entry.is_unit and any(map(_INSTALLS.search, self._sources.code_behind(entry.id)))

    def _seconds(self, entry: ListEntry, waives: Waives) -> float:
        listed = 60 * (waives.minutes_of(entry) or 0)
        marked = 0 if entry.is_unit else self._sources.timeout(entry.id) or 0
        return max(listed, marked) or 60 * DEFAULT_MINUTES

    def _integration(self, group: list[ListEntry], name: str) -> Table:
        """Makes an integration test's launch. Upstream's conftest chooses its tests, from our plugin's list."""
        first = group[0]
        is_whole_id = not first.advice or "[" in first.id  # a list takes no class, and no function with parameters
        arguments = ["--rootdir=.", *PLUGIN_ARGUMENTS, *(["--test-list={out}/test-list.txt"] if is_whole_id else [])]
        arguments += [f"--entry={literal(entry.id)}" for entry in group]
        # By itself it names a workspace after the second of its start, and removes it at the end.
        folders = {"--output-dir": "{out}", "--workspace": f"{{build}}/workspaces/{name}"}
        arguments += [f"{option}={folder}" for option, folder in folders.items() if self._takes(option)]
        if first.id.startswith("perf/test_perf.py"):
            arguments.append("--perf")
        return {
            "pytest": literal(f"{DEFS}/{first.id.partition('::')[0] if is_whole_id else first.id}"),
            "cwd": DEFS,
            "args": arguments,
            "env": self._variables | {"PYTHONPATH": PLUGIN_FOLDER},
            "must-pass": [_glob(entry.id) for entry in group] if is_whole_id else ["*"],
            "hint": first.advice or _out_of_date(first),
        }

    def _unit(self, entry: ListEntry, gpus: int) -> Table:
        """Makes a unittest/ entry's launch. With `tests` as the root, its tests are named as upstream's are."""
        path, *words = map(literal, entry.words)
        # A test that is named runs whatever its marks, and so do those of upstream's sanity check.
        is_named = "::" in path or entry.advice
        if self._takes("--unittest-markexpr") and not is_named and "sanity_check" not in entry.place:
            words = _with_mark(words, "not cpu_only" if gpus else "cpu_only")
        words, keywords = _without_keywords(words)
        if gpus <= 1 and (workers := self._workers.get(entry.id)):  # each worker would see only one of several GPUs
            words.append(f"--workers-by-gpu={literal(json.dumps(workers))}")
        python_path = f"{{build}}/venv/vendored:{{source}}/tests/unittest:{PLUGIN_FOLDER}"
        return {
            **({"filter": keywords} if keywords.strip() else {}),
            "pytest": f"tests/{path}",
            "cwd": "tests",
            "args": [*words, "--rootdir=.", "--ignore=integration", *PLUGIN_ARGUMENTS],
            "env": self._variables | {"PYTHONPATH": python_path},
            "must-pass": ["*"],
            "hint": entry.advice or _out_of_date(entry),
        }

    def _takes(self, option: str) -> bool:
        return f'"{option}"' in self._conftest or f"'{option}'" in self._conftest


def _compiles(entry: ListEntry) -> bool:
    return entry.id.startswith("cpp/")


def _name(first: ListEntry, whole: str, block: Block) -> str:
    """Makes the name of the launch for a process, which stays the same while the list changes around the entry."""
    if first.is_unit:
        telling = " ".join([*first.words[0].rstrip("/").split("/")[-1:], *first.words[1:]])
    else:
        telling = whole.partition("::")[2] or whole
    words = re.findall(r"[A-Za-z0-9_]+", telling.replace(".py", ""))
    mark = digest(whole, block.condition)[:6]
    return "-".join(["-".join(words)[:60].rstrip("-") or "entry", mark])


def _families(group: list[ListEntry]) -> list[str]:
    """Returns the model families that every entry names, since --family cannot narrow a launch."""
    return [family for family in _FAMILIES if all(family in entry.id.lower() for entry in group)]


def _timeouts(group: list[ListEntry], limits: list[float]) -> Table:
    compiling = COMPILE_SECONDS if _compiles(group[0]) else 0
    each = min(limits[0], UNIT_TEST_SECONDS) if group[0].is_unit else max(limits)
    return {"test-timeout": each + compiling, "timeout": min(sum(limits) + compiling + START_SECONDS, LONGEST_SECONDS)}


def _with_mark(words: list[str], mark: str) -> list[str]:
    """Adds a mark to the expression of -m, since pytest keeps only its last -m."""
    if "-m" not in words[:-1]:
        return [*words, "-m", mark]
    place = words.index("-m") + 1
    return [*words[:place], f"({words[place]}) and ({mark})", *words[place + 1 :]]


def _without_keywords(words: list[str]) -> tuple[list[str], str]:
    """Splits off the expression of -k. That becomes the launch's filter, and so combines with --filter."""
    if "-k" not in words[:-1]:
        return words, ""
    place = words.index("-k")
    return [*words[:place], *words[place + 2 :]], words[place + 1]


def _out_of_date(entry: ListEntry) -> str:
    return f"the entry {entry.id} is out of date; correct or remove it at {entry.place}"


def _glob(test: str) -> str:
    """Makes a glob of a test's name, without the braces that could be taken for a placeholder."""
    return re.sub(r"[{}]", "?", test)


def on_nodes(made: LaunchAndWaivers, nodes: int) -> LaunchAndWaivers:
    """Spreads a launch over nodes, with a rank for each GPU, as upstream's CI starts it.

    It becomes a command, since a `pytest` launch expects every rank to run the tests.
    """
    single = made.launch
    launch = {key: value for key, value in single.items() if key not in _ONLY_FOR_PYTEST}
    launch |= {
        "command": f"python3 -m gpumatrix_trtllm_nodes --note {shlex.quote(NEVER_RUN)}",
        "args": [f"--launcher={{source}}/{LAUNCHER}", f"--report={_REPORT}", "--", *_pytest_arguments(made)],
        "junit": [_REPORT],
        "nodes": nodes,
        "ranks": single["gpus"],
        "exclusive": True,  # two launchers on one node may choose the same port
    }
    return LaunchAndWaivers(launch, made.waivers)


def _pytest_arguments(made: LaunchAndWaivers) -> list[str]:
    launch = made.launch
    arguments = [f"{{source}}/{launch['pytest']}", *launch["args"]]
    if "filter" in launch:
        arguments += ["-k", launch["filter"]]
    # gpumatrix cannot skip a test within a command, so pytest must be told.
    of_tests = [each for each in made.waivers if "test" in each and "sm" not in each]
    skipped = {each["test"]: each["reason"] for each in of_tests if each["action"] == "skip"}
    if skipped:
        arguments.append(f"--waived={literal(json.dumps(skip_patterns(skipped)))}")
    return arguments
