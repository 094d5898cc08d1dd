"""Saves what someone has changed in a restored copy, before the copy is restored again or removed."""

import os
import tempfile
import time
from pathlib import Path

from gpumatrix.results.source.provenance import LARGEST_FILE, MOST_FILES
from gpumatrix.store.git import git, run_git, split_paths
from gpumatrix.store.paths import cache, digest

CHECKOUT, READY = "checkout", "ready"  # in an entry of the cache; the second holds the id of the restored tree


def recorded_tree(entry: Path) -> str:
    """Without its id, the copy's index stands for it."""
    tree = (entry / READY).read_text()
    return tree or os.fsdecode(run_git(entry / CHECKOUT, "write-tree")).strip()


def save_edits(entry: Path) -> Path | None:
    """As a patch that `clean` never removes. None where nothing has changed."""
    if not (entry / READY).exists() or not (entry / CHECKOUT / ".git").exists():
        return None
    if not (patch := _changes(entry / CHECKOUT, recorded_tree(entry), "")):
        return None
    folder = cache() / "edits"
    folder.mkdir(exist_ok=True)
    name = f"{entry.name[:12]}-{digest(patch.hex())[:6]}.patch"
    path = next(folder.glob(f"*-{name}"), folder / f"{time.strftime('%Y-%m-%d')}-{name}")
    path.write_bytes(patch)
    return path


def _changes(folder: Path, tree: str, prefix: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        env = {"GIT_INDEX_FILE": f"{scratch}/index"}
        run_git(folder, "read-tree", tree, env=env)
        git(folder, "add", "--all", "--ignore-errors", env=env)
        ignored = split_paths(run_git(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", env=env))
        small = [name for name in ignored if os.lstat(folder / name).st_size <= LARGEST_FILE and name[-1] != "/"]
        git(folder, "update-index", "--add", "--", *small[:MOST_FILES], env=env)
        options = ["--binary", "--ignore-submodules", f"--src-prefix=a/{prefix}", f"--dst-prefix=b/{prefix}"]
        patch = run_git(folder, "diff-index", "--cached", "--patch", *options, tree, env=env)
    for entry in split_paths(run_git(folder, "ls-tree", "-rz", tree)):
        details, _, name = entry.partition("\t")
        _, kind, commit = details.split()
        if kind == "commit" and (folder / name / ".git").exists():
            patch += _changes(folder / name, commit, f"{prefix}{name}/")
    return patch
