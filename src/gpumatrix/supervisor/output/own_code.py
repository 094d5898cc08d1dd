"""Tells the user's own files from those of libraries."""

from __future__ import annotations

import os
import re

from ..protocol import Job

_NOT_OWN = re.compile(r"/(site-packages|dist-packages|_deps|supervisor/plugin)/")


def own_path(job: Job, path: str | None) -> str | None:
    """The path in full, if it is the user's."""
    if not path or path.startswith("<"):
        return None
    code = job["user_code"]
    path = os.path.normpath(path if os.path.isabs(path) else _locate(job, path))
    path = re.sub(rf"^{re.escape(os.path.dirname(code['tree']))}/[^/]+", lambda _: code["tree"], path)
    path = in_source(path, code.get("origins", {}))
    is_inside = any(path.startswith(f"{folder}/") for folder in code["folders"])
    return path if is_inside and not _NOT_OWN.search(path) else None


def in_source(path: str, origins: dict[str, str]) -> str:
    """A file of the project's installed package goes by the path of its original."""
    for copy, original in origins.items():
        if f"{path}/".startswith(f"{copy}/"):
            return original + path[len(copy) :]
    return path


def _locate(job: Job, relative: str) -> str:
    """Tools give a path as the compiler got it, in a folder of the build. Their own guess may be in another clone."""
    code, inner = job["user_code"], re.sub(r"^(\.\./)+", "", relative)
    places = (os.path.join(folder, inner) for folder in (code["tree"], *code["folders"], job["cwd"], "/"))
    return next(filter(os.path.exists, places), relative)
