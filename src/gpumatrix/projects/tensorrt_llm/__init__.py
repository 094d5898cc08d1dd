"""The built-in `tensorrt-llm` project: the manifest for a checkout's layout, put together from the TOML files here."""

import os
from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

from gpumatrix.errors import UsageError
from gpumatrix.manifest import parse_manifest, read_toml
from gpumatrix.matrix import Session
from gpumatrix.projects.project import Project
from gpumatrix.projects.tensorrt_llm.checkout import Checkout, check_buildable, read_checkout
from gpumatrix.store.paths import bundled

Table = dict[str, Any]

DEVEL_IMAGE = "nvcr.io/nvidia/tensorrt-llm/devel"
FILES = {
    "A1": ["common", "engines", "a", "a1"],
    "A2": ["common", "engines", "a", "a2-b"],
    "B": ["common", "engines", "a2-b", "b-c", "b"],
    "C": ["common", "b-c", "c"],
}
PYTHON_RELEASES = [(1, 1), (1, 2), (1, 3)]
PYTHON_NEEDS = "the Python suites need TensorRT-LLM 1.1 to 1.3, in layout B and with its TensorRT back end"


def load(source: Path, models: Path | None) -> Project:
    checkout = read_checkout(source)
    data = reduce(_merge, map(_read, FILES[checkout.layout]))
    _locate_binaries(data, checkout.layout)
    data = _merge(data, _python_suites(checkout))
    data["project"]["notice"] = f"TensorRT-LLM {checkout.version}, layout {checkout.layout}, from {source}"
    base = os.environ.get("GPUMATRIX_TRTLLM_BASE") or f"{DEVEL_IMAGE}:{checkout.version}"
    data["image"]["build-args"] = {"BASE": base}
    if models is None and (default := os.environ.get("LLM_MODELS_ROOT")):
        models = Path(default).expanduser().resolve()
    manifest = parse_manifest(data, origin=f"the tensorrt-llm project, layout {checkout.layout}")
    return Project(manifest=manifest, root=bundled(), source=source, models=models, check=partial(_check, source))


def _read(name: str) -> Table:
    return read_toml(Path(__file__).with_name(f"{name}.toml"))


def _merge(base: Table, later: Table) -> Table:
    """Tables combine key by key and launches by name. Any other later value replaces the earlier one."""
    merged = dict(base)
    for key, value in later.items():
        if key == "launches" and key in base:
            earlier, added = ({launch["name"]: launch for launch in table[key]} for table in (base, later))
            merged[key] = list(_merge(earlier, added).values())
        else:
            merged[key] = _merge(base.get(key, {}), value) if isinstance(value, dict) else value
    return merged


def _locate_binaries(data: Table, layout: str) -> None:
    """The files name each binary relative to upstream's working directory, which is all that moves between layouts."""
    for name, suite in data["suites"].items():
        folder = "cpp/build/tests"
        if layout in ("B", "C"):
            folder += "/unit_tests/multi_gpu" if name == "simple" else "/e2e_tests"
        for launch in suite.get("launches", []):
            launch.update(cwd=folder, gtest=f"{{source}}/{folder}/{launch['gtest']}")


def _python_suites(checkout: Checkout) -> Table:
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


def _check(source: Path, sessions: Sequence[Session]) -> None:
    check_buildable(source)
    python = [session.name for session in sessions if any(launch.kind == "pytest" for launch in session.launches)]
    if python and not (source / "tensorrt_llm/_tensorrt_engine").is_dir():
        raise UsageError(f"{python[0]}: {PYTHON_NEEDS}, and {source} has no tensorrt_llm/_tensorrt_engine")
