"""Starts a real two-node Slurm, and does to it what clusters suffer."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from gpumatrix.store.paths import cache
from gpumatrix.supervisor import processes

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ("slurmctld", "slurmd", "srun", "munged", "ip", "nsenter")
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


def why_no_slurm():
    if missing := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        return f"{missing[0]} is missing; install slurmctld, slurmd, slurm-client, munge and iproute2"
    return "a throw-away Slurm needs root" if os.geteuid() else None


class Slurm:
    """The nodes share `shared`, but nothing else in /tmp that gpumatrix can do without."""

    def __init__(self, shared, gpus=0, packages=None, files=None, **variables):
        """`packages` is the folder of another Slurm than the host's. `files` go beside slurm.conf."""
        self.programs = f"{packages}/usr/bin:{packages}/usr/sbin:" if packages else ""
        self.with_programs = ["sh", "-c", 'PATH=$0$PATH exec "$@"', self.programs]
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        for name, text in (files or {}).items():
            (self.folder / name).write_text(text)
        cache().mkdir(parents=True, exist_ok=True)
        needed = {*shared, ROOT, cache(), Path(sys.prefix), Path(sys.base_prefix)}
        kept = sorted(str(path) for path in needed if path.is_relative_to("/tmp"))
        self._shared_in_tmp = {Path(path).parts[2] for path in kept}
        with (self.folder / "output").open("w") as output:
            self._process = subprocess.Popen(
                ["bash", ROOT / "tests/runner/fixtures/slurm-cluster", self.folder, str(gpus), *kept],
                env=os.environ | {"PATH": self.programs + PATH, "PACKAGES": str(packages or ""), **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def is_ready(self):
        assert self._process.poll() is None, (self.folder / "output").read_text()
        return (self.folder / "ready").exists()

    def on(self, host):
        """The words before a command that is to run on head, n1 or n2. It keeps its working folder."""
        entering = ["nsenter", f"--target={self._first_process(host)}", "--net", "--uts", "--ipc", "--mount", "--pid"]
        return [*entering, "--wd=.", "env", f"SLURM_CONF={self.folder}/slurm.conf", *self.with_programs]

    def gpumatrix(self, *before):
        """The `program` of a gpumatrix on the head, perhaps inside a command such as salloc."""
        return [*self.on("head"), *before, sys.executable, "-m", "gpumatrix"]

    def run(self, *command, host="head"):
        return subprocess.check_output([*self.on(host), *command], text=True, env=os.environ | {"PATH": PATH}).strip()

    def jobs(self):
        """The ids of those that wait or run."""
        return self.run("squeue", "-h", "--states=pending,running", "-o", "%i").split()

    def add_user(self, folder):
        """The folder has the files passwd, group, subuid and subgid that name it."""
        for host in ("head", "n1", "n2"):
            for name in ("passwd", "group", "subuid", "subgid"):
                self.run("mount", "--bind", folder / name, f"/etc/{name}", host=host)

    def kill(self, node):
        os.kill(self._first_process(node), signal.SIGKILL)

    def cut_off(self, node):
        self.run("ip", "link", "set", node.replace("n", "v"), "down")

    def add_dead_interface(self):
        """Gives both nodes an interface that seems to lead to the other, and drops all packets."""
        for number, node in enumerate(("n1", "n2"), 1):
            script = (
                "ip link add $0 type veth peer name sink; ip addr add $1 dev $0; ip link set $0 up; ip link set sink up"
            )
            script += "; ip neigh add $2 lladdr 02:00:00:00:00:01 dev $0"
            self.run("sh", "-ec", script, "eth00", f"10.1.0.{number}/24", f"10.1.0.{3 - number}", host=node)

    def signal_controller(self, number):
        own = processes.descendants(self._process.pid)
        processes.send([pid for pid in own if processes.program(pid) == "slurmctld"], number)

    def leftovers(self, node):
        """Its processes, other than Slurm's, and its temporary files."""
        first = self._first_process(node)
        programs = [processes.program(pid) for pid in processes.descendants(first)]
        files = [file for folder in ("tmp", "dev/shm") for file in Path(f"/proc/{first}/root", folder).iterdir()]
        files = [file for file in files if file.name not in self._shared_in_tmp]
        return [each for each in programs if each and not each.startswith("slurm")] + [file.name for file in files]

    def stop(self):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _first_process(self, host):
        start = f"slurm-cluster\0{'head' if host == 'head' else f'node{chr(0)}{host}'}\0"
        own = processes.descendants(self._process.pid)
        return next(pid for pid in own if processes.program(pid) == "bash" and start in processes.read(pid, "cmdline"))
