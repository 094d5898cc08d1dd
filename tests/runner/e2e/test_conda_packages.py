"""`conda`, `mpi` and `cuda` of [environment], and platforms without pins."""

import asyncio
import json
import platform
import re
import subprocess
import sys

import pytest
from harness import git, made_up_gpus

from gpumatrix.environment.conda import solving, toolchain, tools
from gpumatrix.environment.conda.choices import CondaRequest
from gpumatrix.environment.conda.conda_forge import conda_forge, exactly
from gpumatrix.errors import BuildFailed
from gpumatrix.store.pins import name_in

PINS = toolchain.pins("cpp", "conda")
TRUE = '\nsuites.s.launches = [{ name = "a", command = "true", gpus = 1 }]'
ON_ARM = [sys.executable, "-c", "import platform as p, gpumatrix.cli as c; p.machine = lambda: 'aarch64'; c.main()"]


def by_name(pins):
    return {name_in(pin): pin.partition("=")[2] for pin in pins}


def test_added_packages_leave_every_pin_as_it_is():
    pins = solving.choose(CondaRequest("cpp", "openmpi", 13, ["fmt"]))
    assert set(PINS) < set(pins)
    assert {"fmt", "pkg-config"} <= by_name(pins).keys()


def test_an_old_driver_gets_cuda_12_suggested(gpumatrix, project, tmp_path):
    env = {"FAKE_DRIVER": "550.54", "DOCKER_HOST": f"unix://{tmp_path}/none"}
    settings = {"gpus": made_up_gpus(1), "env": env}
    folder = project(TRUE)
    run = gpumatrix("run", "s", "-C", folder, "--runtime", "host", "--toolchain", "pinned", **settings)
    assert run.code == 3, run
    assert "set `cuda = 12` under [environment]" in run.stderr
    assert "set `cuda = 12` under [environment]" in gpumatrix("doctor", "-C", folder, **settings).stdout
    doctor = gpumatrix("doctor", "-C", project(f"environment.cuda = 12{TRUE}"), **settings)
    assert "ok       driver        550.54, CUDA 12" in doctor.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mpi", "cuda", "specs", "message"),
    [
        ("openmpi", 13, ["fmt", "hdf5=*=mpi_mpich_*"], "'hdf5=*=mpi_mpich_*' of environment.conda and environment.mpi"),
        ("mpich", 13, ["openmpi"], "'openmpi' of environment.conda and environment.mpi = \"mpich\" conflict"),
        ("openmpi", 12, ["cuda-cudart=13"], "'cuda-cudart=13' of environment.conda and environment.cuda = 12 conflict"),
        ("openmpi", 13, ["fmt<11", "fmt>=12"], "'fmt>=12' of environment.conda and 'fmt<11' of environment.conda"),
        ("openmpi", 13, ["fmt=99"], "no build on conda-forge matches 'fmt=99'"),
        ("openmpi", 13, ["hdf55"], "conda-forge has no package 'hdf55'"),
        ("openmpi", 13, ["fmt >= ="], "'fmt >= =' is no package"),
        ("openmpi", 13, ["other::fmt"], "only conda-forge is used"),
    ],
)
def test_what_cannot_be_solved_is_named(mpi, cuda, specs, message):
    with pytest.raises(BuildFailed) as error:
        solving.choose(CondaRequest("cpp", mpi, cuda, specs))
    assert message in str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["fmt=12", "fmt=12.*=h*", "fmt>=11,<13", "conda-forge::fmt", "FMT", "python=3.11"])
def test_specs_may_be_written_as_for_conda(spec):
    chosen = by_name(solving.choose(CondaRequest("cpp", "openmpi", 13, [spec])))
    assert chosen[name_in(spec)].startswith("3.11." if "python" in spec else "12.")
    assert chosen["cmake"] == by_name(PINS)["cmake"]


@pytest.fixture
def arm_mirror(tmp_path):
    """An index without files: the pinned packages as if for aarch64, with other builds, and a newer CMake."""
    with conda_forge("find the pins") as forge:
        records = asyncio.run(forge.find([exactly(pin) for pin in (*PINS, *tools.specs("valgrind"))]))
    packages = {}
    for record in records:
        for version in (record.version, "99.0") if record.name.normalized == "cmake" else (record.version,):
            entry = {"name": record.name.normalized, "version": str(version), "build": str(record.build)}
            entry |= {"build_number": 0, "depends": record.depends}
            packages["{name}-{version}-{build}.conda".format(**entry)] = entry
    text = json.dumps({"packages.conda": packages}).replace("linux-64", "linux-aarch64")
    for subdir, content in (("linux-aarch64", re.sub(r"h[0-9a-f]{7}", "harm", text)), ("noarch", "{}")):
        (tmp_path / "mirror/conda-forge" / subdir).mkdir(parents=True)
        (tmp_path / "mirror/conda-forge" / subdir / "repodata.json").write_text(content)
    return {"CONDA_CHANNEL_ALIAS": (tmp_path / "mirror").as_uri(), "GPUMATRIX_CACHE": str(tmp_path / "cache")}


@pytest.mark.slow
def test_aarch64_gets_the_pinned_versions_in_its_own_builds(gpumatrix, project, arm_mirror):
    folder = project(f"environment.cuda = 13{TRUE}")
    result = gpumatrix("lock", "-C", folder, env=arm_mirror, program=ON_ARM)
    assert result.code == 0, result
    (entry,) = json.loads((folder / "gpumatrix.lock").read_text())["environments"]
    chosen = by_name(entry["pins"]["conda"])
    assert (entry["pins"]["platform"], chosen["gcc_impl_linux-aarch64"][-7:]) == ("linux-aarch64", "=harm_7")
    assert chosen["cmake"].split("=")[0] == by_name(PINS)["cmake"].split("=")[0]
    assert "gpumatrix has never run on linux-aarch64" in result.stdout


@pytest.mark.slow
def test_the_tools_are_solved_for_on_aarch64(monkeypatch, arm_mirror):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    for name, value in arm_mirror.items():
        monkeypatch.setenv(name, value)
    with conda_forge("solve") as forge:
        records = asyncio.run(forge.solve([exactly(spec) for spec in tools.specs("valgrind")]))
    assert {"valgrind", "libgcc"} <= {record.name.normalized for record in records if "harm" in str(record.build)}


@pytest.mark.slow
def test_cmake_and_pkg_config_find_the_packages_and_a_second_run_needs_no_network(gpumatrix, project, runtime):
    manifest = """
        environment = { mpi = "mpich", conda = ["fmt"] }
        build.inputs = ["."]  # or it would depend on the mirror that it is given
        build.run = ["cmake -S {source} -B {build} -G Ninja", "cmake --build {build}"]
        [suites.s]
        launches = [
          { name = "a", command = "mpirun -n 2 {build}/a", expect = "MPICH.* 2 ranks" },
          { name = "b", command = "python3 -m mpi4py --mpi-lib-version", expect = "MPICH" },
        ]
    """
    cmake = """
        cmake_minimum_required(VERSION 3.20)
        project(a CXX)
        find_package(MPI REQUIRED)
        find_package(fmt REQUIRED)
        find_package(PkgConfig REQUIRED)
        pkg_check_modules(BY_PKG_CONFIG REQUIRED fmt=${fmt_VERSION})
        add_executable(a a.cpp)
        target_link_libraries(a fmt::fmt MPI::MPI_CXX)
    """
    code = """
        #include <fmt/base.h>
        #include <mpi.h>
        int main() {
          int size;
          MPI_Init(nullptr, nullptr);
          MPI_Comm_size(MPI_COMM_WORLD, &size);
          fmt::println("MPICH {} with {} ranks", MPICH_VERSION, size);
          return MPI_Finalize();
        }
    """
    folder = project(manifest, CMakeLists_txt=cmake, a_cpp=code)
    toolchain.install_on_host("cpp")
    with_open_mpi = {"PATH": f"{toolchain.prefix('cpp')}/bin:/usr/bin:/bin"}
    first = gpumatrix("run", "s", "-C", folder, "--runtime", runtime, env=with_open_mpi)
    assert first.code == 0, first
    no_mirror = {"CONDA_CHANNEL_ALIAS": (folder / "none").as_uri()}
    second = gpumatrix("run", "s", "-C", folder, "--runtime", runtime, env=no_mirror)
    assert second.code == 0, second
    assert "started" not in second.stdout


@pytest.mark.slow
def test_a_lock_and_a_record_hold_conda_packages_to_their_versions(gpumatrix, project):
    folder = project(
        """
        environment.conda = ["fmt"]
        suites.s.launches = [{ name = "a", command = "pkg-config --modversion fmt; false" }]
        """
    )
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "start")
    assert gpumatrix("lock", "-C", folder).code == 0
    lock = folder / "gpumatrix.lock"
    (newest,) = (pin for pin in json.loads(lock.read_text())["environments"][0]["pins"]["conda"] if "fmt=" in pin)
    older = by_name(solving.choose(CondaRequest("cpp", "openmpi", 13, ["fmt=11"])))["fmt"]
    lock.write_text(lock.read_text().replace(newest, f"fmt={older}"))
    (folder / ".git/info/exclude").write_text("gpumatrix.lock")
    locked = gpumatrix("run", "s", "-C", folder, "--runtime", "host")
    lock.unlink()
    repeated = gpumatrix("repro", locked.out, "-C", folder, "--runtime", "host")
    for result in (locked, repeated):
        assert (result.out / "s/a/rank-0.log").read_text().startswith("11."), result


@pytest.mark.slow
def test_cuda_12_compiles_a_kernel_under_an_old_driver(gpumatrix, project, runtime):
    manifest = """
        environment.cuda = 12
        build.run = ["cmake -S {source} -B {build} -G Ninja -DCMAKE_CUDA_ARCHITECTURES={sm}", "cmake --build {build}"]
        [suites.s]
        sm = [90]
        launches = [
          { name = "a", command = "{build}/a && cuobjdump --list-elf {build}/a", expect = "sm_90", gpus = GPUS },
          { name = "gdb", command = "true", wrapper = ["cuda-gdb", "--version"], expect = "cuda-gdb 12" },
          { name = "check", command = "true", wrapper = ["compute-sanitizer", "--version"], expect = "Version 2025.2" },
        ]
    """.replace("GPUS", "1" if runtime == "host" else "0")
    cmake = "cmake_minimum_required(VERSION 3.20)\nproject(a CXX CUDA)\nadd_executable(a a.cu)\n"
    code = """
        #include <vector>
        static_assert(CUDART_VERSION / 1000 == 12);
        __global__ void fill(float *out) { out[threadIdx.x] = sinf(1); }
        int main() { return std::vector<int>().size(); }
    """
    folder = project(manifest, CMakeLists_txt=cmake, a_cu=code)
    gpus = made_up_gpus(1) if runtime == "host" else None
    result = gpumatrix("run", "s-90", "-C", folder, "--runtime", runtime, gpus=gpus, env={"FAKE_DRIVER": "550.54"})
    assert result.code == 0, result
    assert result.record("s-90")["machine"]["cuda"].startswith("12.")


@pytest.mark.slow
def test_the_fetched_git_works(tmp_path):
    tools.install("git")
    program = tools.address() / tools.prefix("git").name / "bin/git"
    git(tmp_path, "init", "-q")
    git(tmp_path, "commit", "-qm", "start", "--allow-empty")
    git(tmp_path, "tag", "v1")
    subprocess.run([program, "clone", "-q", tmp_path.as_uri(), tmp_path / "clone"], env={}, check=True)
    assert subprocess.check_output([program, "-C", tmp_path / "clone", "describe", "--tags"], env={}) == b"v1\n"


def test_conda_packages_cannot_be_added_to_a_ready_image(gpumatrix, project, builtin_image):
    folder = project('environment.conda = ["fmt"]\nsuites.s.launches = [{ name = "a", command = "true" }]')
    result = gpumatrix("run", "s", "-C", folder, "--image", builtin_image)
    assert result.code == 2, result
    assert "environment.conda cannot add to" in result.stderr
