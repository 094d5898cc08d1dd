#!/usr/bin/env python3
"""Stands before nvidia-smi on a launch's PATH, so that `nvidia-smi -L` lists only the launch's GPUs.

Upstream's tests count that list's lines, and nvidia-smi itself ignores CUDA_VISIBLE_DEVICES.
"""

import os
import re
import shutil
import subprocess
import sys


def main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    others = [folder for folder in os.get_exec_path() if os.path.realpath(folder) != here]
    real = shutil.which("nvidia-smi", path=os.pathsep.join(others))
    if not real:
        print("nvidia-smi: command not found", file=sys.stderr)
        sys.exit(127)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or sys.argv[1:] not in (["-L"], ["--list-gpus"]):
        os.execv(real, [real, *sys.argv[1:]])
    listing = subprocess.run([real, "-L"], stdout=subprocess.PIPE, text=True)
    if listing.returncode:
        print(listing.stdout, end="")
        sys.exit(listing.returncode)
    devices = [device for device in visible.split(",") if device not in ("", "-1")]
    own_first = sorted(listing.stdout.splitlines(), key=lambda line: not any(device in line for device in devices))
    for number, line in enumerate(own_first[: len(devices)]):
        print(re.sub(r"^GPU \d+", f"GPU {number}", line))


if __name__ == "__main__":
    main()
