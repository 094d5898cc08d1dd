"""What goes wrong around the tests is exit 3, and leaves nothing behind."""

import os
import re
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from harness import FIXTURES, GPUMATRIX, compile_library, made_up_gpus, processes_with, wait_until

from gpumatrix.environment.conda import toolchain
from gpumatrix.environment.conda.toolchain import install_conda
from gpumatrix.store.paths import cache

HOST = ("--runtime", "host")
PINNED = (*HOST, "--toolchain", "pinned")


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


class Sleeping:
    """A launch of two ranks that sleep, and the processes above them."""

    def __init__(self, gpumatrix, project, tmp_path, timeout=300):
        self.sleep = f"sleep 1000.{uuid.uuid4().int % 10**12}"
        command = (
            f"echo $$ $TMPDIR > {tmp_path}/new-$RANK; mv {tmp_path}/new-$RANK {tmp_path}/up-$RANK; exec {self.sleep}"
        )
        manifest = f'suites.s.launches = {{ name = "a", command = "{command}", ranks = 2, timeout = {timeout} }}'
        self.run = gpumatrix.start("run", "s", *PINNED, cwd=project(manifest))
        wait_until(lambda: (tmp_path / "up-0").exists() and (tmp_path / "up-1").exists())
        pid, self.scratch = (tmp_path / "up-0").read_text().split()
        self.mpirun = parent(parent(int(pid)))
        self.supervisor = parent(self.mpirun)
        self.agent = parent(self.supervisor)

    def finish(self):
        result = self.run.finish(90)
        assert not processes_with(self.sleep) and not os.path.exists(self.scratch), result
        assert not list(Path("/dev/shm").glob(os.path.basename(self.scratch).rpartition("-")[0] + "*"))
        return result


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_mpirun_is_killed(gpumatrix, project, tmp_path, number):
    launch = Sleeping(gpumatrix, project, tmp_path)
    os.kill(launch.mpirun, number)
    result = launch.finish()
    assert result.code == 3 and "s/a: mpirun was ended from outside" in result.stderr, result


@pytest.mark.slow
def test_a_stopped_supervisor_still_keeps_the_timeout(gpumatrix, project, tmp_path):
    launch = Sleeping(gpumatrix, project, tmp_path, timeout=6)
    os.kill(launch.supervisor, signal.SIGSTOP)
    assert launch.finish().launches("s")["a"]["cause"] == "hang"


@pytest.mark.parametrize("with_agent", [False, True])
def test_a_killed_supervisor_leaves_nothing(gpumatrix, project, tmp_path, with_agent):
    launch = Sleeping(gpumatrix, project, tmp_path)
    if with_agent:
        os.kill(launch.supervisor, signal.SIGSTOP)
        os.kill(launch.agent, signal.SIGKILL)
    os.kill(launch.supervisor, signal.SIGKILL)
    assert launch.finish().code == 3


def test_the_cache_is_deleted_in_mid_run(gpumatrix, project, tmp_path):
    manifest = f"""
        build.run = "echo true > {{build}}/t.sh"
        suites.s.launches = {{ name = "a", command = "rm -r {tmp_path}/cache; sh {{build}}/t.sh" }}
    """
    result = gpumatrix("run", "s", *HOST, cwd=project(manifest), env={"GPUMATRIX_CACHE": tmp_path / "cache"})
    assert result.code == 3 and "the cache was deleted during the run" in result.stderr, result


@pytest.mark.parametrize(("limit", "code"), [("-Sn 40", 0), ("-n 40", 3), ("-n 50", 3)])
def test_a_low_limit_on_open_files(gpumatrix, limit, code):
    command = ("-C", FIXTURES / "faults", "run", "clean", *PINNED)
    assert gpumatrix(*command, "--build-only").code == 0
    result = gpumatrix(*command, program=["bash", "-c", f'ulimit {limit}; exec "$@"', "bash", *GPUMATRIX])
    assert result.code == code and ("ulimit -n" in result.stderr) == bool(code), result


def check_mismatch(result):
    assert result.code == 3 and "which is not Open MPI's library" in result.stderr, result
    assert [launch["status"] for launch in result.launches("s").values()] == ["cancelled"] * len(result.launches("s"))
    assert '<testcase name="(launch)"' in (result.out / "s/junit.xml").read_text()


def test_a_program_for_another_mpi_is_refused(gpumatrix, project):
    manifest = """suites.s.launches = [
        { name = "a", command = "./program --flag", ranks = 4 },
        { name = "b", pytest = "test_a.py", ranks = 2 },
    ]"""
    folder = project(manifest, test_a_py="import ctypes\ndef test_loads(): assert ctypes.CDLL('./libmpi.so.12')")
    compile_library("int MPI_Init() { return 0; }", folder / "libmpi.so.12", "-Wl,-soname,libmpi.so.12")
    compiler = toolchain.address(toolchain.prefix("cpp")) / "bin/gcc"
    link = [compiler, "-xc", "-", "-xnone", "libmpi.so.12", "-Wl,-rpath,$ORIGIN", "-o", "program"]
    subprocess.run(link, input="int MPI_Init(); int main() { return MPI_Init(); }", text=True, check=True, cwd=folder)
    check_mismatch(gpumatrix("run", "s", *PINNED, cwd=folder))


@pytest.mark.slow
def test_a_gtest_linked_to_a_real_mpich_is_refused(gpumatrix, project):
    tools = cache() / "projects/faults/mpich-tools"
    if not (tools / "bin/pytest").exists():
        install_conda(["python=3.12.11", "mpich=4.3.1", "mpi4py=4.1.0", "pytest=8.3.4"], tools, tools)
    link = f"-I{tools}/include {tools}/lib/libmpi.so -Wl,-rpath,{tools}/lib -lgtest -pthread"
    manifest = f"""
        build.run = "g++ faults.cpp {link} -o {{build}}/faults"
        suites.s.launches = {{ name = "a", gtest = "faults", filter = "After.Passes", ranks = 4 }}
    """
    folder = project(manifest)
    shutil.copy(FIXTURES / "harder_faults/faults.cpp", folder)
    check_mismatch(gpumatrix("run", "s", *PINNED, cwd=folder))


def test_a_cancelled_rank_gets_time_to_clean_up(gpumatrix, project, runtime):
    script = """
        import os, pathlib, signal, sys, time
        from mpi4py import MPI
        def clean_up(*_):
            time.sleep(2 * MPI.COMM_WORLD.rank)
            pathlib.Path(sys.argv[1], f"clean-{MPI.COMM_WORLD.rank}").touch()
            os._exit(1)
        signal.signal(signal.SIGTERM, clean_up)
        pathlib.Path(sys.argv[1], f"up-{MPI.COMM_WORLD.rank}").touch()
        time.sleep(1000)
    """
    folder = project('suites.s.launches = { name = "a", command = "python3 r.py {out}", ranks = 2 }', r_py=script)
    started = gpumatrix.start("run", "s", "--runtime", runtime, "--toolchain", "pinned", cwd=folder)
    wait_until(lambda: len(list(started.out.glob("s/a/up-*"))) == 2)
    started.process.send_signal(signal.SIGINT)
    assert started.finish(30).code == 130 and len(list(started.out.glob("s/a/clean-*"))) == 2


def test_only_the_shared_memory_that_killed_ranks_made_is_removed(gpumatrix, project, tmp_path):
    name = f"/dev/shm/test-{uuid.uuid4().hex}"
    script = f"""
        import mmap, os, pathlib, signal, time
        maps = []
        for suffix in ("old", "made-" + os.environ["RANK"]):
            with open("{name}-" + suffix, "a+b") as file:
                file.truncate(4096)
                maps.append(mmap.mmap(file.fileno(), 4096))
        time.sleep(1)
        pathlib.Path("{tmp_path}/up").touch()
        while not os.path.exists("{name}-stranger"):
            time.sleep(0.05)
        only_read = open("{name}-stranger")
        time.sleep(0.5)
        if os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000)
    """
    Path(f"{name}-old").touch()
    try:
        folder = project('suites.s.launches = { name = "a", command = "python3 r.py", ranks = 2 }', r_py=script)
        started = gpumatrix.start("run", "s", *PINNED, cwd=folder)
        wait_until((tmp_path / "up").exists)
        Path(f"{name}-stranger").touch()
        assert started.finish().code == 1
    finally:
        left = sorted(Path("/dev/shm").glob(f"{os.path.basename(name)}-*"))
        for path in left:
            path.unlink()
    assert list(map(str, left)) == [f"{name}-old", f"{name}-stranger"]


def test_a_launchs_own_choice_of_gpus_counts_within_those_that_it_holds(gpumatrix, project):
    launch = '{{ name = "{}", command = "echo $CUDA_VISIBLE_DEVICES", gpus = 2, env.CUDA_VISIBLE_DEVICES = "{}" }}'
    manifest = f"suites.s.launches = [{launch.format('index', '1')}, {launch.format('uuid', 'GPU-0000')}]"
    settings = {"gpus": made_up_gpus(4), "env": {"CUDA_VISIBLE_DEVICES": "2,3"}}
    result = gpumatrix("run", "s", *HOST, "--toolchain", "path", cwd=project(manifest), **settings)
    assert (result.out / "s/index/rank-0.log").read_text() == "GPU-0003\n", result
    assert "counts within its 2 GPUs" in result.stdout and "names GPU-0000, which it has no lock on" in result.stdout


@pytest.mark.slow
def test_a_kill_for_memory_is_named_with_its_limit(gpumatrix, project):
    own = re.search(r"^\d+:memory:(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    if not own or not os.access(parent := Path(f"/sys/fs/cgroup/memory{own[1]}"), os.W_OK):
        pytest.skip("needs a memory cgroup of version 1, under which it may make its own")
    (group := parent / f"gpumatrix-test-{os.getpid()}").mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(400 << 20))
        (group / "memory.swappiness").write_text("0")
        hoard = "python3 -c 'kept = bytes(range(256)) * (4 << 20)'"
        folder = project(f'suites.s.launches = [{{ name = "a", command = "exec {hoard}" }}]')
        inside = ["sh", "-c", 'echo $$ > "$0/cgroup.procs"; exec "$@"', group, *GPUMATRIX]
        result = gpumatrix("run", "s", "--runtime", "host", cwd=folder, program=inside)
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
    assert result.code == 1 and "for lack of memory, at the limit of 400 MiB" in result.stdout, result


def test_openmps_file_of_a_process_that_skips_its_clean_up_is_removed(gpumatrix, project):
    script = """
        import ctypes, glob, os, sys
        ctypes.CDLL(f"{sys.prefix}/lib/libomp.so").omp_get_max_threads()
        print(*glob.glob(f"/dev/shm/*_{os.getpid()}_*"), flush=True)
        os._exit(0)
    """
    folder = project('suites.s.launches = [{ name = "a", command = "python3 leave.py" }]', leave_py=script)
    result = gpumatrix("run", "s", "--runtime", "host", "--toolchain", "pinned", cwd=folder)
    made = (result.out / "s/a/rank-0.log").read_text().split()
    assert result.code == 0 and made and not any(map(os.path.exists, made)), result
