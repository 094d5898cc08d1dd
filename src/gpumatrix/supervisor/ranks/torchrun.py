"""The command and the variables of `start = "torchrun"`."""

from __future__ import annotations

import shlex
import sys

from ..launchers import torchrun
from ..protocol import Job, own_ranks, shares_of


def command(job: Job, program: list[str], remote_shell: str = "") -> list[str]:
    """Starts the program on each rank. It reaches the other nodes through that stand-in for ssh."""
    start = [sys.executable, "-I", "-S", torchrun.__file__, job["cwd"]]
    first = end = len(own_ranks(job))
    remote = []
    for share in shares_of(job)[1:]:
        on_node = [*start, f"{end}:{end + share['ranks']}", "--", *program]
        remote += [remote_shell, share["node"], f"exec {shlex.join(on_node)}"]
        end += share["ranks"]
    return [*start, f"0:{first}", *remote, "--", *program]


def variables(job: Job, rank: int) -> dict[str, object]:
    """Those that torchrun sets, besides the ones that every rank gets."""
    return {
        "GROUP_RANK": job["placement"]["node_index"] if "placement" in job else 0,
        "GROUP_WORLD_SIZE": len(shares_of(job)) or 1,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": job["ranks"],
        "TORCHELASTIC_RUN_ID": "gpumatrix",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }
