"""Records which code ran, so that `repro` can restore it."""

import os
import re
import tempfile
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path

from gpumatrix import __version__
from gpumatrix.matrix.project import Project
from gpumatrix.results.record import Record, Settings, Source
from gpumatrix.results.scrubbing.secrets import Secrets
from gpumatrix.results.source.fingerprint import WorkingTree
from gpumatrix.store.git import git
from gpumatrix.store.paths import bundled, digest

LARGEST_FILE = 1 << 20
LARGEST_DIFF = 4 << 20
MOST_FILES = 1000
_PRIVATE_FILES = (
    *(".env*", "*.env", ".netrc", ".pypirc", ".npmrc", ".git-credentials", ".htpasswd", ".secrets*", "*.tfvars"),
    *("*.pem", "*.key", "*.p12", "*.pfx", "id_rsa*", "id_ecdsa*", "id_ed25519*"),
    *("credentials", "credentials.json", "token", "*.token", "token.txt", "secrets.*ml", "secrets.json"),
)
_PRIVATE_TEXT = re.compile(
    r"PRIVATE KEY-----|(token|secret|password|passwd|api_?key)[\"']?\s*[:=]\s*"
    r"(\"[^\"\s]{6,}\"|'[^'\s]{6,}'|[\w/+=-]{12,}$)",
    re.IGNORECASE | re.MULTILINE,
)


def describe_source(project: Project, checkout: WorkingTree, secrets: Secrets, with_untracked: bool = False) -> Source:
    """Describes the code that is to run. The content of untracked files is recorded only `with_untracked`."""
    source = Source(project.manifest.project.name)
    if project.root != project.source:
        source.kind = "checkout"
    elif project.root == bundled() and not (project.root / ".git").exists():
        source.kind, source.fingerprint = "bundled", __version__
        return source
    if not checkout.commit:
        source.fingerprint = checkout.files.digest
        return source
    source.commit, source.subfolder = checkout.commit, checkout.subfolder
    top, (tracked, _) = checkout.top, checkout.changes
    if hashes := checkout.hashes:
        source.fingerprint = digest(source.commit, hashes)
        source.diff, recorded = _diff(top, list(hashes) if with_untracked else tracked, secrets)
        source.omitted = [name for name in hashes if name not in recorded][:MOST_FILES]
        source.hashes = {name: hashes[name] for name in source.omitted} or None
    return source


def record_of_current_code(project: Project) -> Record:
    """Returns an empty record with the code that a run would test if it started now."""
    tree, settings = WorkingTree(project.source), Settings(package=project.package)
    source = describe_source(project, tree, Secrets())
    return Record("", "incomplete", source=source, settings=settings, ignored=tree.ignored)


def _diff(top: Path, changed: list[str], secrets: Secrets) -> tuple[str, set[str]]:
    """Returns the diff, and the files that it holds.

    It uses an index and an object store of its own, so that nothing in the user's repository is written.
    """
    wanted = list(islice((name for name in changed if _may_record(top, name, secrets)), MOST_FILES))
    if not wanted:
        return "", set()
    objects = top / os.fsdecode(git(top, "rev-parse", "--git-path", "objects") or b"").strip()
    with tempfile.TemporaryDirectory() as scratch:
        env = {
            "GIT_INDEX_FILE": f"{scratch}/index",
            "GIT_OBJECT_DIRECTORY": scratch,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": str(objects),
        }
        git(top, "read-tree", "HEAD", env=env)
        updated = git(top, "update-index", "--add", "--remove", "--replace", "--", *wanted, env=env)
        raw = git(top, "diff-index", "--cached", "--patch", "--binary", "HEAD", env=env)
    diff = os.fsdecode(raw or b"")
    if updated is None or raw is None or len(raw) > LARGEST_DIFF or secrets.hide(diff) != diff:
        return "", set()
    return diff, set(wanted)


def _may_record(top: Path, name: str, secrets: Secrets) -> bool:
    path = top / name
    if any(fnmatch(path.name, pattern) for pattern in _PRIVATE_FILES):
        return False
    if path.is_symlink() or not path.exists():
        return True
    if not path.is_file() or not os.access(path, os.R_OK) or path.stat().st_size > LARGEST_FILE:
        return False
    text = os.fsdecode(path.read_bytes())
    return secrets.hide(text) == text and not _adds_private_text(top, name, text)


def _adds_private_text(top: Path, name: str, text: str) -> bool:
    suspects = {found[0] for found in _PRIVATE_TEXT.finditer(text)}
    if not suspects:
        return False
    # What the commit holds already is no secret: a model's source is full of `eos_token = "..."`.
    committed = os.fsdecode(git(top, "cat-file", "blob", f"HEAD:{name}") or b"")
    return any(suspect not in committed or "KEY---" in suspect for suspect in suspects)
