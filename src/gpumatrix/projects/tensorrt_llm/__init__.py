"""The built-in `tensorrt-llm` project: a manifest made of the TOML files here, and of the checkout's own test lists."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gpumatrix.errors import Unavailable, UsageError
from gpumatrix.manifest import parse_manifest
from gpumatrix.manifest.tables import Waiver
from gpumatrix.matrix import Session
from gpumatrix.matrix.checkout_options import CheckoutOptions
from gpumatrix.matrix.project import Project
from gpumatrix.projects.tensorrt_llm import disaggregated, package
from gpumatrix.projects.tensorrt_llm.checkout import Checkout, build_inputs, check_buildable, read_checkout
from gpumatrix.projects.tensorrt_llm.launches import Table
from gpumatrix.projects.tensorrt_llm.layouts import FILES, PYTHON_NEEDS, PYTHON_RELEASES, manifest_of_layout
from gpumatrix.projects.tensorrt_llm.listed import Listed
from gpumatrix.projects.tensorrt_llm.nodes import NEVER_RUN
from gpumatrix.store.paths import bundled

__all__ = ["DEVEL_IMAGE", "FILES", "PYTHON_NEEDS", "PYTHON_RELEASES", "RELEASE_IMAGE", "Table", "load"]

DEVEL_IMAGE = "nvcr.io/nvidia/tensorrt-llm/devel"
RELEASE_IMAGE = "nvcr.io/nvidia/tensorrt-llm/release"


def load(
    source: Path, models: Path | None, options: CheckoutOptions | None = None, waivers: Sequence[Waiver] = ()
) -> Project:
    checkout, options = read_checkout(source), package.checked(options or CheckoutOptions())
    if models is None and (default := os.environ.get("LLM_MODELS_ROOT")):
        models = Path(default).expanduser().resolve()
    data = manifest_of_layout(checkout, models, waivers)
    data["build"]["inputs"] = build_inputs(source)
    listed = Listed(source, has_models=bool(models), with_waives=not (options.no_waives or options.test))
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
    check = partial(_check, source, models, options)
    return Project(
        manifest,
        bundled(),
        source,
        models,
        check,
        options,
        package=tested,
        warnings=tuple(listed.warnings),
        unreadable=tuple(name for name, tests in listed.lists.items() if tests.problem and name in manifest.suites),
        runs_one_launch=bool(options.test),
    )


def _add_lists(data: Table, listed: Listed, checkout: Checkout, options: CheckoutOptions) -> None:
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
            disaggregated.add_entries(data, listed)
        of_lists = listed.every_list(taken=data["suites"])
        data["suites"] |= of_lists["suites"]
        data["waivers"] += of_lists["waivers"]


def _build_where_no_sm_is_known(data: Table) -> None:
    """[build] is for one SM. A list for several, or for a GPU that is new to us, gets all that upstream supports."""
    build = data["build"]
    command = build["run"][0].replace(" --sm {sm}", "").replace(" --targets {targets}", "")
    data["prepare"]["package"] = build | {"run": [command], "axes": [], "builds": True}
    for suite in data["suites"].values():
        if "sm" not in suite and "unavailable" not in suite:
            suite.update(build=False, needs=["package"])


def _notice(checkout: Checkout, options: CheckoutOptions, tested: str | None) -> str:
    notice = f"TensorRT-LLM {checkout.version}, layout {checkout.layout}, from {checkout.root}"
    if options.stage:
        notice += f"; stage {options.stage}"
    return f"{notice}; testing {tested}" if tested else notice


def _base_image(checkout: Checkout, options: CheckoutOptions) -> str:
    if own := os.environ.get("GPUMATRIX_TRTLLM_BASE"):
        return own
    if options.release and not options.precompiled:
        return f"{RELEASE_IMAGE}:{options.release}"
    return f"{DEVEL_IMAGE}:{options.release or checkout.version}"


def _check(source: Path, models: Path | None, options: CheckoutOptions, sessions: Sequence[Session]) -> None:
    if not options.is_prebuilt:
        check_buildable(source)
    elif all(launch.kind == "gtest" for session in sessions for launch in session.launches):
        raise UsageError(f"{sessions[0].name} has only gtests here, and {package.NO_GTESTS}")
    for session in sessions:
        # Not by `requires`, which would search the whole of a shared models folder for links.
        if models and not models.is_dir() and any("LLM_MODELS_ROOT" in launch.env for launch in session.launches):
            raise Unavailable(f"{session.name}: {models} is no folder; name that of the models with --models")
        is_ours = any(launch.program.startswith("{project}") for launch in session.launches)
        if is_ours and not (source / "tensorrt_llm/_tensorrt_engine").is_dir():
            raise UsageError(f"{session.name}: {PYTHON_NEEDS}, and {source} has no tensorrt_llm/_tensorrt_engine")
