"""Builds the TensorRT-LLM checkout in the working folder, incrementally, and installs it into a venv."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from common import install_test_extras, make_venv, note_origin, run, start

BUILD_WHEEL = "scripts/build_wheel.py"
BYTES_A_JOB = 4 << 30  # an estimate, for nvcc on the CUTLASS kernels
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# A library that the image has is built in. Upstream's script does not check these folders.
LIBRARY_ROOTS = {
    "--trt_root": "/usr/local/tensorrt",
    "--nixl_root": "/opt/nvidia/nvda_nixl",
    "--mooncake_root": "/usr/local/Mooncake",
}
# Without a clean build, these keep an interrupted or outdated configuration from being used.
REFRESH_FLAGS = ["--configure_cmake", "--generate_fmha"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, required=True)
    parser.add_argument("--sm", help="default: all that upstream supports")
    parser.add_argument("--generator")
    parser.add_argument("--targets", nargs="*", default=[], help="the gtests to build")
    parser.add_argument("--further", type=shlex.split, default=[], help="options of build_wheel.py")
    args = parser.parse_args()

    # The venv goes whenever gpumatrix starts a build afresh, as for --rebuild. Then cpp/build must go too.
    flags = [] if args.venv.exists() else ["--clean"]
    python, jobs = make_venv(args.venv), str(job_count(len(os.sched_getaffinity(0)), memory()))
    flags += ["-a", f"{args.sm}-real"] if args.sm else []
    flags += ["-G", args.generator] if args.generator else []
    flags += args.further
    run(python, BUILD_WHEEL, "-j", jobs, "--use_ccache", "--skip_building_wheel", *optional_flags(python), *flags)
    if args.targets:
        targets = test_targets(args.targets)
        run("cmake", "--build", "cpp/build", "--config", "Release", "--parallel", jobs, "--target", *targets)
        if "google-tests" in targets:
            (args.venv / "has-all-gtests").touch()
    install_test_extras(python)
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--editable", ".")
    note_origin(args.venv, Path("tensorrt_llm").resolve())


def job_count(cores: int, available: int) -> int:
    return max(1, min(cores, available // BYTES_A_JOB))


def memory() -> int:
    """Returns the bytes that are available on the host, or the container's limit."""
    kibibytes = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    limits = [path.read_text().strip() for path in CGROUP_LIMITS if path.exists()]
    return min([int(kibibytes[0]) << 10, *(int(limit) for limit in limits if limit.isdecimal())])


def optional_flags(python: str) -> list[str]:
    """Returns the wanted flags that this version of upstream's script knows."""
    usage = subprocess.run([python, BUILD_WHEEL, "--help"], stdout=subprocess.PIPE, text=True, check=True).stdout
    roots = [f"{flag}={root}" for flag, root in LIBRARY_ROOTS.items() if flag in usage and os.path.isdir(root)]
    wanted = REFRESH_FLAGS if has_static_nvrtc() else [*REFRESH_FLAGS, "--nvrtc_dynamic_linking"]
    return roots + [flag for flag in wanted if flag in usage]


def has_static_nvrtc() -> bool:
    """Looks for the static NVRTC library in the CUDA toolkit that CMake will find."""
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
    return any(any(toolkit.glob(f"{folder}/libnvrtc_static.a")) for folder in ("lib*", "lib/*", "targets/*/lib"))


def test_targets(wanted: list[str]) -> list[str]:
    """Returns the targets to build: those named after the binaries, or all gtests where there are none such."""
    folders = Path("cpp/build/CMakeFiles/TargetDirectories.txt").read_text().splitlines()
    targets = wanted if set(wanted) <= {Path(folder).stem for folder in folders} else ["google-tests"]
    # Until it joined the bindings, the preparation scripts imported a module with a target of its own.
    helpers = Path("cpp/tests/resources/scripts/build_engines_utils.py")
    separate_spec = helpers.is_file() and b"init_model_spec_module" in helpers.read_bytes()
    return [*targets, "modelSpec"] if separate_spec else targets


if __name__ == "__main__":
    start(main)
