"""Starts a launch's ranks without MPI, for `start = "torchrun"`. Run as a script, once on each node.

Its arguments are a folder, this node's ranks as FIRST:END, three words for each other node (a stand-in for ssh, the
node, and its command), and after `--` the command of one rank.
"""

from __future__ import annotations

import os
import sys

RANK_VARIABLE = "GPUMATRIX_RANK"


def main(cwd: str, ranks: str, *words: str) -> int:
    end_of_others = words.index("--")
    others, command = words[:end_of_others], words[end_of_others + 1 :]
    os.chdir(cwd)
    for index in range(0, len(others), 3):
        os.posix_spawn(others[index], others[index : index + 3], os.environ)
    first, end = map(int, ranks.split(":"))
    for rank in range(first, end):
        os.posix_spawn(command[0], command, {**os.environ, RANK_VARIABLE: str(rank)})
    statuses = [os.wait()[1] for _ in range(len(others) // 3 + end - first)]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
