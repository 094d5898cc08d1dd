"""A small image for an engine without a daemon, made of this host's shell and Python."""

import os
import re
import shutil
import subprocess
from pathlib import Path

PROGRAMS = ("bash", "sh", "cat", "env", "head", "python3", "unshare")


def small_sandbox(parent, apptainer_path):
    root, definition = parent / "sandbox", parent / "empty.def"
    definition.write_text("Bootstrap: scratch\n")
    apptainer(apptainer_path, "build", "--sandbox", root, definition)
    return small_root(root)


def small_root(root):
    library = Path("/usr/lib", Path("/usr/bin/python3").resolve().name)
    shutil.copytree(library, root / library.relative_to("/"), ignore=shutil.ignore_patterns("test", "config-*"))
    programs = [f"/usr/bin/{name}" for name in PROGRAMS]
    needs = subprocess.check_output(["ldd", *programs, *library.glob("lib-dynload/*.so")], text=True)
    for file in {*programs, "/bin/sh", *re.findall(r"(/\S+) \(0x", needs)}:
        (root / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, root / file[1:])
    return root


def apptainer(path, *arguments):
    subprocess.check_call(["apptainer", "--silent", *arguments], env=os.environ | {"PATH": path})
