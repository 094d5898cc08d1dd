"""Turns the entries of a list's block into a manifest's launches and waivers, on one node or several."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpumatrix.frameworks.globs import skip_patterns
from gpumatrix.manifest.placeholders import literal
from gpumatrix.store.paths import digest
from gpumatrix.tensorrt_llm.ci.entries import ListEntry, TimeoutMarks
from gpumatrix.tensorrt_llm.ci.lists import Block
from gpumatrix.tensorrt_llm.ci.waives import Waives

Table = dict[str, Any]

DEFS = "tests/integration/defs"
PLUGIN_FOLDER = "{project}/docker/tensorrt-llm/plugin"
PLUGIN_ARGUMENTS = ("-p", "gpumatrix_trtllm", "--package-origin={build}/venv/package-origin")
DEFAULT_MINUTES = 60  # upstream's, for an entry
UNIT_TEST_SECONDS = 2400  # and for each test of a unittest/ entry
START_SECONDS = 300  # for importing TensorRT-LLM and collecting
COMPILE_SECONDS = 4 * 3600
_FAMILIES = ("llama", "deepseek", "qwen", "gemma", "mistral", "mixtral", "nemotron", "kimi", "minimax", "glm", "gpt")
# These entries neither take fixed ports, nor choose GPUs by the host's numbers, nor end processes by name, nor run pip.
_SOCIABLE = re.compile(r"(accuracy|unittest)/(?!.*(disagg|serv|(?<![a-z])ray))")
LAUNCHER = "tensorrt_llm/llmapi/trtllm-llmapi-launch"
NEVER_RUN = "launches on several nodes have never run with the real TensorRT-LLM"
_REPORT = "{out}/pytest.xml"
_ONLY_FOR_PYTEST = ("pytest", "filter", "test-timeout")


class LaunchAndWaivers(NamedTuple):
    launch: Table
    waivers: list[Table]  # without their session


@dataclass(frozen=True)
class LaunchMaker:
    """Makes the launches of one checkout's entries."""

    conftest: str  # its text tells which options it takes
    has_models: bool
    installs_ray: bool
    marks: TimeoutMarks

    def make(self, block: Block, entries: Sequence[ListEntry], gpus: int, waives: Waives) -> Iterator[LaunchAndWaivers]:
        for group in _groups(entries):
            launch = self._launch(block, group, gpus, waives)
            yield LaunchAndWaivers(launch, [each | {"launch": launch["name"]} for each in waives.waivers_for(group)])

    def _launch(self, block: Block, group: list[ListEntry], gpus: int, waives: Waives) -> Table:
        first, is_ray = group[0], block.is_for_ray
        name = _name(group, block)
        launch = self._unit(first, gpus) if first.is_unit else self._integration(group, name)
        if is_ray and self._takes("--run-ray"):
            launch["args"].append("--run-ray")
        return launch | {
            "name": name,
            "gpus": gpus,
            "gpu-model": list(block.models),
            "gpu-memory": block.gpu_memory,
            "exclusive": is_ray or not _SOCIABLE.match(first.id),
            "tags": block.tags,
            "family": _families(group),
            "needs": ["ray"] if is_ray and self.installs_ray else [],
            **_timeouts(group, [self._seconds(entry, waives) for entry in group]),
        }

    def _seconds(self, entry: ListEntry, waives: Waives) -> float:
        listed = 60 * (waives.minutes_of(entry) or 0)
        marked = 0 if entry.is_unit else self.marks.seconds(entry.id) or 0
        return max(listed, marked) or 60 * DEFAULT_MINUTES

    def _integration(self, group: list[ListEntry], name: str) -> Table:
        """Makes an integration test's launch. Upstream's conftest chooses its tests, from our plugin's list."""
        first = group[0]
        arguments = ["--rootdir=.", *PLUGIN_ARGUMENTS, "--test-list={out}/test-list.txt"]
        arguments += [f"--entry={literal(entry.id)}" for entry in group]
        # By itself it names a workspace after the second of its start, and removes it at the end.
        folders = {"--output-dir": "{out}", "--workspace": f"{{build}}/workspaces/{name}"}
        arguments += [f"{option}={folder}" for option, folder in folders.items() if self._takes(option)]
        if first.id.startswith("perf/test_perf.py"):
            arguments.append("--perf")
        return {
            "pytest": literal(f"{DEFS}/{first.id.partition('::')[0]}"),
            "cwd": DEFS,
            "args": arguments,
            "env": self._env(PLUGIN_FOLDER),
            "must-pass": [_glob(entry.id) for entry in group],
            "hint": _out_of_date(first),
        }

    def _unit(self, entry: ListEntry, gpus: int) -> Table:
        """Makes a unittest/ entry's launch. With `tests` as the root, its tests are named as upstream's are."""
        path, *words = map(literal, entry.words)
        # A test that is named runs whatever its marks, and so do those of upstream's sanity check.
        is_named = "::" in path or entry.advice
        if self._takes("--unittest-markexpr") and not is_named and "sanity_check" not in entry.place:
            words = _with_mark(words, "not cpu_only" if gpus else "cpu_only")
        words, keywords = _without_keywords(words)
        return {
            **({"filter": keywords} if keywords.strip() else {}),
            "pytest": f"tests/{path}",
            "cwd": "tests",
            "args": [*words, "--rootdir=.", "--ignore=integration", *PLUGIN_ARGUMENTS],
            "env": self._env(f"{{build}}/venv/vendored:{{source}}/tests/unittest:{PLUGIN_FOLDER}"),
            "must-pass": ["*"],
            "hint": entry.advice or _out_of_date(entry),
        }

    def _env(self, python_path: str) -> dict[str, str]:
        models = "{models}" if self.has_models else "{prepared}"  # it must exist
        return {
            "LLM_ROOT": "{source}",
            "LLM_BACKEND_ROOT": "{source}/triton_backend",
            "LLM_MODELS_ROOT": models,
            "MODEL_CACHE_DIR": models,
            "CPP_TEST_TIMEOUT_OVERRIDDEN": str(DEFAULT_MINUTES * 60),  # as in upstream's CI
            "PYTHONPATH": python_path,
        }

    def _takes(self, option: str) -> bool:
        return f'"{option}"' in self.conftest or f"'{option}'" in self.conftest


def _compiles(entry: ListEntry) -> bool:
    return entry.id.startswith("cpp/")


def _process_of(entry: ListEntry) -> str:
    """Names the process that runs an entry. Only those of a cpp/ file share one, since each process compiles anew."""
    return entry.id.partition("::")[0] if _compiles(entry) and not entry.is_isolated else entry.id


def _groups(entries: Sequence[ListEntry]) -> list[list[ListEntry]]:
    groups = defaultdict(list)
    for entry in {entry.id: entry for entry in entries}.values():
        groups[_process_of(entry)].append(entry)
    return list(groups.values())


def _name(group: list[ListEntry], block: Block) -> str:
    """Makes a launch's name, which stays the same while the list changes around the entry."""
    first = group[0]
    whole = _process_of(first)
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
    return {"test-timeout": each + compiling, "timeout": min(sum(limits) + compiling + START_SECONDS, 1e7)}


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
    skipped = {each["test"]: each["reason"] for each in made.waivers if "test" in each and each["action"] == "skip"}
    if skipped:
        arguments.append(f"--waived={literal(json.dumps(skip_patterns(skipped)))}")
    return arguments
