"""The `tensorrt-llm` project: a manifest made of the files in manifests/, and of the checkout's own test lists."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from posixpath import basename

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.frameworks import globs
from gpumatrix.manifest import parse_manifest, read_toml
from gpumatrix.manifest.tables import Waiver
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import Project, ProjectHook
from gpumatrix.store.paths import bundled
from gpumatrix.tensorrt_llm import package
from gpumatrix.tensorrt_llm.checkout import UpstreamCheckout, build_inputs, check_buildable, read_checkout
from gpumatrix.tensorrt_llm.launches import NEVER_RUN, Table
from gpumatrix.tensorrt_llm.options import CheckoutOptions
from gpumatrix.tensorrt_llm.suites import ListSuites, add_disaggregated_entries

DEVEL_IMAGE = "nvcr.io/nvidia/tensorrt-llm/devel"
RELEASE_IMAGE = "nvcr.io/nvidia/tensorrt-llm/release"
FILES = {
    "A1": ["common", "engines", "a", "a1"],
    "A2": ["common", "engines", "a", "a2-b"],
    "B": ["common", "engines", "a2-b", "b-c", "b"],
    "C": ["common", "b-c", "c"],
}
PYTHON_RELEASES = [(1, 1), (1, 2), (1, 3)]
PYTHON_NEEDS = "the Python suites need TensorRT-LLM 1.1 to 1.3, in layout B and with its TensorRT back end"
OVERFLOW_TEST = "MPIUtils.VectorBcastOverflow"
OVERFLOW_MEBIBYTES = 26_000  # on each rank
HANDOFF_MODEL = "llama-models/llama-7b-hf"


@dataclass(frozen=True)
class _TensorRtLlmHook(ProjectHook):
    source: Path
    models: Path | None
    options: CheckoutOptions
    unreadable_lists: tuple[str, ...]  # by the names of the sessions that they would have given

    def narrow(self, sessions: list[Session], fits_host: Callable[[Session], bool]) -> list[Session]:
        """Keeps the first launch of --test that fits, as they are alternatives. If none does, the first says why."""
        if not self.options.test:
            return sessions
        each_alone = [replace(session, launches=(launch,)) for session in sessions for launch in session.launches]
        # Without a GPU, a test that is also listed for one would do less, or nothing.
        each_alone = [each for each in each_alone if each.gpus] or each_alone
        return [next(filter(fits_host, each_alone), each_alone[0])]

    def check_patterns(self, patterns: Sequence[str]) -> None:
        """A glob must not go green without a session that a typo has taken away."""
        for name in self.unreadable_lists:
            if any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns or ["*"]):
                raise UsageError(f"{name} is among the sessions, and its file cannot be read; mend it, or leave it out")

    def check_sessions(self, sessions: Sequence[Session]) -> None:
        source, models = self.source, self.models
        if not self.options.is_prebuilt:
            check_buildable(source)
        elif all(launch.framework.name == "gtest" for session in sessions for launch in session.launches):
            raise UsageError(f"{sessions[0].name} has only gtests here, and {package.NO_GTESTS}")
        for session in sessions:
            # Not by `requires`, which would search the whole of a shared models folder for links.
            if models and not models.is_dir() and any("LLM_MODELS_ROOT" in launch.env for launch in session.launches):
                raise Unavailable(f"{session.name}: {models} is no folder; name that of the models with --models")
            is_ours = any(launch.program.startswith("{project}") for launch in session.launches)
            if is_ours and not (source / "tensorrt_llm/_tensorrt_engine").is_dir():
                raise UsageError(f"{session.name}: {PYTHON_NEEDS}, and {source} has no tensorrt_llm/_tensorrt_engine")


def load_checkout(source: Path, models: Path | None, options: CheckoutOptions, waivers: Sequence[Waiver]) -> Project:
    """Makes the project of a checkout. `waivers` are those that the caller will add to it."""
    checkout = read_checkout(source)
    options = package.checked(options)
    if models is None and (default := os.environ.get("LLM_MODELS_ROOT")):
        models = Path(default).expanduser().resolve()
    data = _manifest_of_layout(checkout, models, waivers)
    data["build"]["inputs"] = build_inputs(source)
    listed = ListSuites(source, has_models=bool(models), with_waives=not (options.no_waives or options.test))
    _add_lists(data, listed, checkout, options)
    if tested := package.describe(options, checkout):
        package.install_instead_of_building(data, options, checkout, tested)
    else:
        _build_where_no_sm_is_known(data)
    data["project"]["notice"] = _notice(checkout, options, tested)
    if any("nodes" in launch for suite in data["suites"].values() for launch in suite.get("launches", ())):
        data["project"]["notice"] += f"; {NEVER_RUN}"
    data["image"]["build-args"] = {"BASE": _base_image(checkout, options)}
    manifest = parse_manifest(data, origin=f"the tensorrt-llm project, layout {checkout.layout}")
    unreadable = tuple(name for name, tests in listed.lists.items() if tests.problem and name in manifest.suites)
    hook = _TensorRtLlmHook(source, models, options, unreadable)
    project = Project(manifest, bundled(), source, models, hook=hook)
    return replace(project, recorded_options=options.as_json(), package=tested, warnings=tuple(listed.warnings))


def _add_lists(data: Table, listed: ListSuites, checkout: UpstreamCheckout, options: CheckoutOptions) -> None:
    if listed.ray:
        install = f"python3 -m pip install -c {{build}}/venv/keep-torch.txt '{listed.ray}'"
        data["prepare"]["ray"] = {"run": [install], "env": {"PIP_CACHE_DIR": "{cache}/pip"}}
        data["prepare"]["ray"] |= {"inputs": ["tensorrt_llm/version.py"], "axes": [], "builds": True}
    if options.test:
        data.update(listed.one_test(options.test, options.stage))
    elif options.stage:
        data.update(listed.one_stage(options.stage))
    else:
        if checkout.layout == "C":
            add_disaggregated_entries(data, listed)
        of_lists = listed.every_list(taken=data["suites"])
        data["suites"] |= of_lists["suites"]
        data["waivers"] += of_lists["waivers"]


def _build_where_no_sm_is_known(data: Table) -> None:
    """Builds all SMs that upstream supports for the lists that name several, or a GPU that is new to us."""
    build = data["build"]
    command = build["run"][0].replace(" --sm {sm}", "").replace(" --targets {targets}", "")
    data["prepare"]["package"] = build | {"run": [command], "axes": [], "builds": True}
    for suite in data["suites"].values():
        if "sm" not in suite and "unavailable" not in suite:
            suite.update(build=False, needs=["package"])


def _notice(checkout: UpstreamCheckout, options: CheckoutOptions, tested: str | None) -> str:
    notice = f"TensorRT-LLM {checkout.version}, layout {checkout.layout}, from {checkout.root}"
    if options.stage:
        notice += f"; stage {options.stage}"
    return f"{notice}; testing {tested}" if tested else notice


def _base_image(checkout: UpstreamCheckout, options: CheckoutOptions) -> str:
    if own := os.environ.get("GPUMATRIX_TRTLLM_BASE"):
        return own
    if options.release and not options.precompiled:
        return f"{RELEASE_IMAGE}:{options.release}"
    return f"{DEVEL_IMAGE}:{options.release or checkout.version}"


def _manifest_of_layout(checkout: UpstreamCheckout, models: Path | None, waivers: Sequence[Waiver]) -> Table:
    """Puts the files in manifests/ together: the C++ launches of the layout, and gpumatrix's Python suites."""
    files = FILES[checkout.layout] + (["mooncake"] if checkout.has_mooncake else [])
    data: Table = reduce(_merge, map(_read, files), {"prepare": {}, "waivers": []})
    _locate_binaries(data, checkout.layout)
    data = _merge(data, _python_suites(checkout))
    if checkout.has_overflow_test and not any(map(_skips_overflow_test, waivers)):
        utilities = next(each for each in data["suites"]["simple"]["launches"] if each["name"] == "mpi-utils")
        utilities["host-memory"] = utilities["ranks"] * OVERFLOW_MEBIBYTES
    if models and not (models / HANDOFF_MODEL).exists():
        reason = f"it needs {HANDOFF_MODEL} under --models, which upstream's own tests do without"
        data["waivers"].append({"session": "disagg-*", "launch": "python-handoff", "action": "skip", "reason": reason})
    return data


def _read(name: str) -> Table:
    return read_toml(Path(__file__).with_name("manifests") / f"{name}.toml")


def _merge(base: Table, later: Table) -> Table:
    """Combines tables key by key, and launches by name. Any other later value replaces the earlier one."""
    merged = dict(base)
    for key, value in later.items():
        if key == "launches" and key in base:
            earlier, added = ({launch["name"]: launch for launch in table[key]} for table in (base, later))
            merged[key] = list(_merge(earlier, added).values())
        else:
            merged[key] = _merge(base.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def _locate_binaries(data: Table, layout: str) -> None:
    """Completes each binary's path. The files give it relative to a folder that moves between layouts."""
    for name, suite in data["suites"].items():
        folder = "cpp/build/tests"
        if layout in ("B", "C"):
            folder += "/unit_tests/multi_gpu" if name == "simple" or layout == "C" else "/e2e_tests"
        for launch in suite.get("launches", []):
            binary = launch["gtest"]
            launch.update(cwd=folder, gtest=f"{{source}}/{folder}/{binary}", targets=[basename(binary)])


def _python_suites(checkout: UpstreamCheckout) -> Table:
    data = _read("python")
    if checkout.layout == "B" and checkout.release in PYTHON_RELEASES:
        return data
    reason = f"{PYTHON_NEEDS}; this checkout is {checkout.version}, layout {checkout.layout}"
    suites = {
        name: {axis: suite[axis] for axis in ("sm", "transport", "family") if axis in suite} | {"unavailable": reason}
        for name, suite in data["suites"].items()
        if name != "disagg"  # which goes on without its Python launch
    }
    return {"suites": suites}


def _skips_overflow_test(waiver: Waiver) -> bool:
    is_for_launch = globs.matches(waiver.launch, "mpi-utils")
    return waiver.action == "skip" and is_for_launch and globs.matches(waiver.test or "", OVERFLOW_TEST)
