"""The host runtime: the tools on PATH where they suffice, and otherwise the pinned toolchain in the cache."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpumatrix.environment import variables
from gpumatrix.environment.conda import toolchain
from gpumatrix.environment.conda.choices import conda_pins
from gpumatrix.environment.wanted import EnvironmentSpec, unmet_choices
from gpumatrix.environment.worker import Worker
from gpumatrix.errors import Unavailable
from gpumatrix.machine.gpus import Gpu
from gpumatrix.matrix import Session
from gpumatrix.matrix.project import Project
from gpumatrix.plan.work import build_commands
from gpumatrix.runtime.agent import in_thread
from gpumatrix.runtime.base import Bind, Environment, probe_command
from gpumatrix.runtime.local import LocalChannel
from gpumatrix.store.limits import read_limited
from gpumatrix.store.paths import PACKAGE, digest
from gpumatrix.supervisor import launchers
from gpumatrix.supervisor.launchers import LAUNCHERS
from gpumatrix.supervisor.probes.cmake_presets import FOR_BUILD_PRESETS, version_of
from gpumatrix.supervisor.probes.environment_probe import Facts

_ALWAYS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "HOME", "USER", "LOGNAME", "XDG_CACHE_HOME")
# These would mix the caller's tools into the pinned toolchain.
_FINDERS = (
    *("CC", "CXX", "CUDACXX", "CUDAHOSTCXX", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("CMAKE_PREFIX_PATH", "PKG_CONFIG_PATH", "CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT", "MPI_HOME"),
    *(name for launcher in LAUNCHERS.values() for name in launcher.tool_variables),
    "UCX_MODULE_DIR",
    *("PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "CONDA_PREFIX", "PYENV_*"),
)
_PINNED_PROGRAMS = ("cmake", "ctest", "ninja", "nvcc", "mpirun", "mpiexec", "mpicc", "mpicxx", "mpic++", "g++", "c++")
_SOUGHT_MPI = "the MPI that CMake looks for"
_FOR_PRESETS = "ninja and a CMake that can follow every preset"


class HostRuntime:
    name = "host"
    isolated = False
    shares_devices = True
    library = PACKAGE.parent

    def __init__(self, choice: str) -> None:
        self._choice = choice

    async def provide(
        self, project: Project, sessions: Sequence[Session], variant: str, work: Worker, wanted: EnvironmentSpec
    ) -> Environment:
        if self._choice == "pinned":
            return await _pinned(variant, work, wanted, "as --toolchain asks")
        if self._choice == "auto" and wanted.needs_toolchain:
            return await _pinned(variant, work, wanted, "as [environment] asks")
        environment, missing = await in_thread(on_path, project, sessions)
        if variant == "torch-gpu" and _has_torch_for_cpu(environment):
            missing.append("a torch that is built for CUDA")
        if self._choice == "path":
            missing = [each for each in missing if not _may_come_later(each, sessions, wanted)]
        if not missing:
            return replace(environment, wanted=wanted)
        if self._choice == "path":
            remedy = "leave out" if wanted.packages.conda else "install that, or leave out"
            raise Unavailable(f"PATH lacks {', '.join(missing)}; {remedy} --toolchain path")
        return await _pinned(variant, work, wanted, f"because PATH lacks {', '.join(missing)}")

    def network_apart(self, network: str) -> str | None:
        return None

    def channel(
        self, project: Project, environment: Environment, binds: list[Bind], gpus: Sequence[Gpu]
    ) -> LocalChannel:
        return LocalChannel(environment.env)


async def _pinned(variant: str, work: Worker, wanted: EnvironmentSpec, why: str) -> Environment:
    conda = await conda_pins(wanted, variant, work)
    prefix = toolchain.prefix(variant, conda)
    if not toolchain.is_installed(prefix):
        await work(
            "toolchain", "gpumatrix.environment.conda.toolchain:install_on_host", {"variant": variant, "conda": conda}
        )
    toolchain.require_unchanged(prefix)
    env = variables.matching(os.environ, _ALWAYS)
    address = toolchain.address(prefix)
    env |= {
        "PATH": f"{address}/bin{os.pathsep}{env.get('PATH', os.defpath)}",
        "PYTHONNOUSERSITE": "1",
        # A lock may hold no pkg-config, and then the host's runs.
        "PKG_CONFIG_LIBDIR": f"{address}/lib/pkgconfig{os.pathsep}{address}/share/pkgconfig",
        "BOOSTROOT": str(address),  # or Meson would take the host's Boost; a user's BOOST_ROOT goes before it
        "GIT_CONFIG_SYSTEM": "/etc/gitconfig",  # the toolchain's git would miss the host's settings, such as LFS's
    }
    if conda:  # or CMake would look in /usr first
        env["CMAKE_PREFIX_PATH"] = str(address)
    return Environment(
        digest(prefix),
        "the pinned toolchain",
        pinned=True,
        env=env,
        entry=prefix,
        wanted=wanted,
        conda=conda,
        has_toolchain=True,
        why=why,
    )


def _has_torch_for_cpu(environment: Environment) -> bool:
    return bool(environment.facts and environment.facts["packages"].get("torch", "").endswith("+cpu"))


def _may_come_later(missing: str, sessions: Sequence[Session], wanted: EnvironmentSpec) -> bool:
    # pip, the build or a prepare step may yet provide a module. CMake may find an MPI elsewhere, or need none.
    if missing in (_SOUGHT_MPI, _FOR_PRESETS) or (wanted.requirements and missing.startswith("Python's ")):
        return True
    return any(missing == f"Python's {module}" for session in sessions for module in session.table.required_modules)


def on_path(project: Project, sessions: Sequence[Session]) -> tuple[Environment, list[str]]:
    """Describes the tools on PATH, and lists what the sessions need that is not among them."""
    env = variables.matching(os.environ, (*_ALWAYS, *_FINDERS))
    programs, modules = _needed_tools(project, sessions)
    missing = [program for program in sorted(programs) if not shutil.which(program)]
    if any(session.environment.conda for session in sessions):
        missing.append("the packages of environment.conda")
    if missing:
        return Environment("", ""), missing
    facts = _probe(shutil.which("python3") or sys.executable, sorted(modules), env)
    missing = [f"Python's {module}" for module in facts["missing"]]
    missing += dict.fromkeys(each for session in sessions for each in unmet_choices(session.environment, facts))
    if "cmake" in programs and _lacks_googletest(project.source):
        missing.append("googletest")
    if project.manifest.build.preset and "cmake" in programs and not _can_follow_presets():
        missing.append(_FOR_PRESETS)
    if _lacks_mpi_for_ctest(project.source, sessions):
        missing.append(_SOUGHT_MPI)
    tools = {name: shutil.which(name) for name in (*_PINNED_PROGRAMS, "python3")}
    identity = digest(tools, facts["tools"], variables.matching(env, (*_FINDERS, "LD_LIBRARY_PATH"), ["PYENV_*"]))
    return Environment(identity, "the tools on PATH", env=env, facts=facts), missing


def _needed_tools(project: Project, sessions: Sequence[Session]) -> tuple[set[str], set[str]]:
    """Finds the programs and Python modules that the sessions need, as far as the manifest shows."""
    programs = set(project.manifest.project.tools)
    modules: set[str] = set()
    for session in sessions:
        programs |= _pinned_programs_in(build_commands(project.manifest, session))
        modules.update(session.table.required_modules)
        if session.environment.pip or session.environment.requirements or session.environment.install:
            programs.add("python3")
            modules.add("pip")
        for launch in session.launches:
            needs = launch.framework.needs(project.source / launch.program, launch.workers)
            programs |= needs.programs
            modules |= needs.modules
            if launch.framework.is_shell:
                programs |= _pinned_programs_in([launch.program])
            steps_have_ranks = any(project.manifest.prepare[name].ranks for name in launch.needs)
            if launch.has_mpirun or needs.launcher or steps_have_ranks:
                programs.add(launchers.DEFAULT.program)
    return programs, modules


def _pinned_programs_in(commands: Sequence[str]) -> set[str]:
    words = re.split(r"[\s;&|()]+", " ".join(commands).replace("Ninja", " ninja "))
    return set(words).intersection(_PINNED_PROGRAMS)


def _can_follow_presets() -> bool:
    # The manifest does not show the preset's generator.
    return bool(shutil.which("ninja")) and version_of("cmake") >= FOR_BUILD_PRESETS


def _lacks_googletest(source: Path) -> bool:
    # Only a project that asks CMake to find googletest needs it installed: many bring their own.
    prefixes = ["/usr", "/usr/local", *os.environ.get("CMAKE_PREFIX_PATH", "").split(os.pathsep)]
    prefixes += map(os.path.dirname, os.get_exec_path())
    if any(Path(prefix, "include/gtest/gtest.h").exists() for prefix in prefixes):
        return False
    return _cmake_says(source, rb"find_package\(\s*GTest\b[^)]*REQUIRED")


def _lacks_mpi_for_ctest(source: Path, sessions: Sequence[Session]) -> bool:
    # The manifest does not show which of CTest's tests have ranks, and a build without MPI may leave those out.
    has_own_parts = any(launch.framework.has_own_parts for session in sessions for launch in session.launches)
    has_mpi = shutil.which(launchers.DEFAULT.program)
    return has_own_parts and not has_mpi and _cmake_says(source, rb"(?i:find_package)\s*\(\s*MPI\b")


def _cmake_says(source: Path, pattern: bytes) -> bool:
    files = (file for depth in range(3) for file in source.glob("*/" * depth + "CMakeLists.txt"))
    return any(re.search(pattern, read_limited(file)) for file in files)


def _probe(python: str, modules: list[str], env: dict[str, str]) -> Facts:
    argv = [*probe_command(python, HostRuntime.library), *modules]
    done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        facts: Facts = json.loads(done.stdout.splitlines()[-1])
    except (ValueError, IndexError):
        problem = done.stderr.decode(errors="replace").strip()[-300:]
        raise Unavailable(f"{python} does not work: {problem}; mend it, or use --toolchain pinned") from None
    return facts
