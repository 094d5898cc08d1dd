"""Fetches the artifacts of a GitHub Actions run with `gh`, which holds the user's login."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpumatrix.errors import Unavailable, UsageError

MOST_BYTES = 4 << 30
# As gpu.yml names them, and as the default of --out suggests. Others may be large, and gh stops at one that is no zip.
_OURS = ("*-results-*-attempt-*", "gpumatrix-results*")
_BY_HAND = "download the artifact's zip from the run's page and give that"
_RUN = re.compile(r"https://([\w.-]+)/(\w[\w.-]*/[\w.-]+)/actions/runs/([0-9]+)(?:[/?#].*)?")


@contextmanager
def downloaded(url: str) -> Iterator[Path]:
    if not (found := _RUN.fullmatch(url)):
        raise UsageError(f"{url!r} is no run's URL; it reads https://github.com/OWNER/REPO/actions/runs/NUMBER")
    host, repository, run = found.groups()
    # gh would send GH_ENTERPRISE_TOKEN to whichever host a link names.
    if host not in ("github.com", os.environ.get("GH_HOST")):
        raise UsageError(f"{host!r} is not github.com; if it is your GitHub server, set GH_HOST={host}")
    if not shutil.which("gh"):
        raise Unavailable(f"a run's URL needs GitHub's `gh` command; install it, or {_BY_HAND}")
    command = ["gh", "run", "download", run, "--repo", f"{host}/{repository}"]
    with tempfile.TemporaryDirectory(prefix="gpumatrix-") as folder:
        problem = _download([*command, *(f"--pattern={each}" for each in _OURS)], Path(folder))
        if problem and "no artifact matches" in problem:  # a workflow of the user's own chose another name
            problem = _download(command, Path(folder))
        if problem:
            raise Unavailable(f"gh could not download run {run}: {problem}; check `gh auth status`, or {_BY_HAND}")
        yield Path(folder)


def _download(command: list[str], folder: Path) -> str | None:
    """Returns gh's complaint."""
    with tempfile.TemporaryFile() as log:
        if not (status := _run_within_limit([*command, "--dir", str(folder)], folder, log.fileno())):
            return None
        log.seek(0)
        return log.read().decode(errors="replace").strip()[-500:] or f"it exited with {status}"


def _run_within_limit(command: list[str], folder: Path, log: int) -> int:
    """gh unpacks what it downloads, with no limit of its own."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
        try:
            while _size(folder) <= MOST_BYTES:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(0.2)
        finally:
            process.kill()
    raise UsageError(f"the run's artifacts are larger than {MOST_BYTES >> 30} GiB; {_BY_HAND}")


def _size(top: Path) -> int:
    total = 0
    for folder, _, names in os.walk(top):
        with suppress(OSError):
            total += sum(max(4096, os.lstat(os.path.join(folder, name)).st_size) for name in names)
    return total
