"""Puts the files in manifests/ together: the C++ launches of a checkout's layout, and gpumatrix's Python suites."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from posixpath import basename

from gpumatrix.frameworks import globs
from gpumatrix.manifest import read_toml
from gpumatrix.manifest.tables import Waiver
from gpumatrix.tensorrt_llm.checkout import UpstreamCheckout
from gpumatrix.tensorrt_llm.launches import Table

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


def manifest_of_layout(checkout: UpstreamCheckout, models: Path | None, waivers: Sequence[Waiver]) -> Table:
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
