"""Builds the TensorRT-LLM checkout in the working folder for one SM, incrementally, and installs it into a venv."""

import argparse
import importlib.metadata
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

BUILD_WHEEL = "scripts/build_wheel.py"
UPSTREAM_JOBS = 12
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
    parser.add_argument("--sm", required=True)
    parser.add_argument("--generator")
    args = parser.parse_args()

    # The venv goes whenever gpumatrix starts a build afresh, as for --rebuild. Then cpp/build must go too.
    clean = [] if args.venv.exists() else ["--clean"]
    python = make_venv(args.venv)
    os.environ["PIP_CONSTRAINT"] = (args.venv / "keep-torch.txt").as_uri()
    jobs = str(min(UPSTREAM_JOBS, len(os.sched_getaffinity(0))))
    flags = ["-a", f"{args.sm}-real", "-j", jobs, "--use_ccache", "--skip_building_wheel", *optional_flags(python)]
    run(python, BUILD_WHEEL, *flags, *clean, *(["-G", args.generator] if args.generator else []))
    run("cmake", "--build", "cpp/build", "--config", "Release", "--parallel", jobs, "--target", *test_targets())
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--editable", ".")


def make_venv(folder: Path) -> str:
    """The image's packages, plus a place for the checkout's requirements that outlives the container."""
    constraint = folder / "keep-torch.txt"
    if not constraint.exists():
        venv.create(folder, system_site_packages=True, symlinks=True)
        # With this, a requirement that NVIDIA's torch does not meet fails instead of replacing it.
        torch = next(iter(importlib.metadata.distributions(name="torch")), None)
        constraint.write_text(f"torch=={torch.version}\n" if torch else "")
    return str(folder / "bin/python3")


def optional_flags(python: str) -> list[str]:
    """Those that this version of the script knows."""
    usage = subprocess.run([python, BUILD_WHEEL, "--help"], stdout=subprocess.PIPE, text=True, check=True).stdout
    roots = [f"{flag}={root}" for flag, root in LIBRARY_ROOTS.items() if flag in usage and os.path.isdir(root)]
    return roots + [flag for flag in REFRESH_FLAGS if flag in usage]


def test_targets() -> list[str]:
    # Until it joined the bindings, the preparation scripts imported a module with a target of its own.
    helpers = Path("cpp/tests/resources/scripts/build_engines_utils.py")
    separate_spec = helpers.is_file() and b"init_model_spec_module" in helpers.read_bytes()
    return ["google-tests", "modelSpec"] if separate_spec else ["google-tests"]


def run(*command: str) -> None:
    print("+", shlex.join(command), flush=True)
    # Upstream's script can ask a question, and nobody is there to answer it.
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"`{shlex.join(error.cmd)}` failed with status {error.returncode}; its output is above")
