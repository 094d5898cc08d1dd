"""Installs the package under test instead of building it: a wheel, a release image, or a wheel's binaries."""

import re
import shlex
import zipfile
from dataclasses import replace
from pathlib import Path

from gpumatrix.errors import UsageError
from gpumatrix.manifest.placeholders import literal
from gpumatrix.store.paths import digest
from gpumatrix.tensorrt_llm.checkout import UpstreamCheckout
from gpumatrix.tensorrt_llm.launches import PLUGIN_ARGUMENTS, PLUGIN_FOLDER, Table
from gpumatrix.tensorrt_llm.options import CheckoutOptions

SCRIPTS = "{project}/docker/tensorrt-llm"
NO_GTESTS = "a wheel holds no gtests; leave out --wheel, --release and --precompiled to build them"
_MOVES_THE_BUILD = re.compile(r"-b|--build_(type|dir|root)")
_REQUIREMENTS = ("requirements.txt", "requirements-dev.txt", "requirements-grpc-smg.txt", "constraints.txt")
_INPUTS = (*_REQUIREMENTS, "setup.py", "tensorrt_llm/version.py")


def checked(options: CheckoutOptions) -> CheckoutOptions:
    """Checks the options, and returns them with the wheel's whole path and the release as its image is tagged."""
    if options.wheel and options.release:
        raise UsageError("--wheel and --release each name a package; keep one")
    if options.build_wheel_args:
        _check_build_options(options.build_wheel_args, options.is_prebuilt)
    release = options.release and options.release.strip().removeprefix("v")
    if release is not None and not re.fullmatch(r"\d+\.\d+\.\d+[a-z0-9.]*", release):
        raise UsageError(f"--release {options.release!r} is no version; write it as in 1.2.1 or 1.3.0rc5")
    # Not resolved: pip reads the file's name, which a link's target may not have.
    wheel = options.wheel and options.wheel.expanduser().absolute()
    if wheel:
        wheel = wheel.resolve() if wheel.is_dir() else wheel.parent.resolve() / wheel.name
    return replace(options, wheel=wheel, release=release)


def _check_build_options(words: str, is_prebuilt: bool) -> None:
    if is_prebuilt:
        raise UsageError("--build-wheel-args is for a build; leave out --wheel, --release and --precompiled")
    try:
        options = shlex.split(words)
    except ValueError:
        raise UsageError(f"--build-wheel-args {words!r} has quotes that are not closed") from None
    if moving := next(filter(_MOVES_THE_BUILD.match, options), None):
        raise UsageError(f"--build-wheel-args: {moving} would move the build out of cpp/build; leave it out")


def describe(options: CheckoutOptions, checkout: UpstreamCheckout) -> str | None:
    """Describes the package. The text differs for two wheels of one name, and not for one in two folders."""
    if options.wheel and options.precompiled and options.wheel.is_dir():
        package = f"the built tree {options.wheel.name} (contents {_binaries(options.wheel)})"
    elif options.wheel:
        package = f"{options.wheel.name} (contents {_contents(options.wheel)})"
    elif options.precompiled:
        package = f"NVIDIA's wheel of {options.release or checkout.version}"
    else:
        return options.release and f"the package of NVIDIA's release image {options.release}"
    return f"the checkout's Python over the binaries of {package}" if options.precompiled else package


def _binaries(tree: Path) -> str:
    """Hashes a built tree by the sizes and times of its package's binaries."""
    found = {str(path.relative_to(tree)): path.stat() for path in tree.glob("tensorrt_llm/**/*.so") if path.exists()}
    if not found:
        raise UsageError(f"{tree} has no binaries under tensorrt_llm/; name the top folder of a checkout that is built")
    return digest(sorted((name, status.st_size, status.st_mtime_ns) for name, status in found.items()))


def _contents(wheel: Path) -> str:
    """Hashes a wheel by its RECORD, which has a hash of each file, so that the gigabytes need not be read."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            records = [name for name in archive.namelist() if re.fullmatch(r"tensorrt_llm-[^/]+-info/RECORD", name)]
            if records and wheel.suffix == ".whl":
                return digest(archive.read(records[0]).hex(), [each.CRC for each in archive.infolist()])
    except OSError as error:
        raise UsageError(f"cannot read the wheel {wheel}: {error.strerror}; check its path") from None
    except zipfile.BadZipFile:
        raise UsageError(f"{wheel} is no wheel, or only a part of one; fetch it again") from None
    raise UsageError(f"{wheel} is no wheel of tensorrt_llm; name a file such as tensorrt_llm-1.2.1-...whl")


def install_instead_of_building(
    data: Table, options: CheckoutOptions, checkout: UpstreamCheckout, package: str
) -> None:
    """Adds a prepare step that installs the package, in a tree apart from that of a build."""
    data["project"]["tools"] = ["mpirun", "python3"]
    for step in data["prepare"].values():
        step["needs"] = ["package", *step.get("needs", [])]
    data["prepare"]["package"] = {
        "run": [f"python3 {SCRIPTS}/install.py --venv {{build}}/venv {_install_arguments(options, checkout)}"],
        "inputs": [SCRIPTS, *(name for name in _INPUTS if (checkout.root / name).exists())],
        "env": {"PIP_CACHE_DIR": "{cache}/pip", "PACKAGE": literal(package)},  # another package runs it again
        "builds": True,
        "axes": [],
        "pass-env": [],
    }
    if options.wheel:
        data["container"]["mounts"] = [{"from": literal(str(options.wheel)), "to": literal(str(options.wheel))}]
    for name, suite in data["suites"].items():
        if "unavailable" not in suite:
            _without_build(name, suite, data["waivers"])


def _install_arguments(options: CheckoutOptions, checkout: UpstreamCheckout) -> str:
    words = ["--wheel", str(options.wheel)] if options.wheel else ["--version", options.release or checkout.version]
    return literal(shlex.join([*words, "--precompiled"] if options.precompiled else words))


def _without_build(name: str, suite: Table, waivers: list[Table]) -> None:
    if all("gtest" in launch for launch in suite["launches"]):
        suite["unavailable"] = NO_GTESTS
        return
    suite.update(build=False, needs=["package", *suite.get("needs", [])])
    for launch in suite["launches"]:
        if "gtest" in launch:
            waivers.append({"session": f"{name}-*", "launch": launch["name"], "action": "skip", "reason": NO_GTESTS})
        elif launch.get("pytest", "").startswith("{project}"):
            # In the checkout's top folder, Python would import the checkout's package.
            env = launch.get("env", {}) | {"PYTHONPATH": PLUGIN_FOLDER, "LLM_ROOT": "{source}"}
            launch.update(cwd="{build}", args=list(PLUGIN_ARGUMENTS), env=env)
