"""Keeps what is slow to make, such as a built engine, and reuses it only if it matches and was finished."""

import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def fingerprint(model: Path) -> list[tuple[str, int, int]]:
    """Stands for a model folder's contents in a key, without reading its weights."""
    files = sorted(path for path in model.iterdir() if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def reuse_or_make(root: Path, make: Callable[[Path], object], **key: object) -> Path:
    """The folder that `make` filled for this key. An engine's key is its model, version, SM and options."""
    description = json.dumps(key, sort_keys=True, default=repr)
    folder = root / hashlib.sha256(description.encode()).hexdigest()[:16]
    finished = folder / "finished.json"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not finished.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            finished.write_text(description)
    return folder
