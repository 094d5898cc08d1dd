"""Where gpumatrix keeps things."""

import hashlib
import json
import os
import shutil
from pathlib import Path
from typing import Any

from gpumatrix.store.account import home

PACKAGE = Path(__file__).resolve().parents[1]


def bundled() -> Path:
    """The folder with gpumatrix.toml, docker/, constraints/ and the reference suites: in the wheel, or the checkout."""
    packaged = PACKAGE / "bundled"
    return packaged if packaged.is_dir() else PACKAGE.parents[1]


def cache() -> Path:
    # Written out, not asked of platformdirs: the noxfile needs it before any dependency is installed.
    if chosen := os.environ.get("GPUMATRIX_CACHE"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or home() / ".cache", "gpumatrix").expanduser().resolve()


def locks() -> Path:
    """Shared by all users of the host, so it follows neither HOME nor TMPDIR."""
    return Path(os.environ.get("GPUMATRIX_LOCKS") or "/tmp/gpumatrix-locks").expanduser().resolve()


def digest(*parts: object) -> str:
    """A short name for cache entries, made from all that they depend on."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def write_whole(path: Path, text: str) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """A file, a link or a whole folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def read_state(path: Path) -> dict[str, Any]:
    """A JSON object that we cached; a missing or damaged one is empty."""
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return state if isinstance(state, dict) else {}


def python_calling(function: str, python: str, root: Path = PACKAGE.parent) -> list[str]:
    """A command that calls `module:function` of this copy of gpumatrix, installed or not, without PYTHONPATH."""
    module, name = function.split(":")
    code = f"import sys; sys.path[0:1] = [sys.argv.pop(1)]; from {module} import {name}; {name}()"
    return [python, "-c", code, str(root)]
