"""Expected errors, and the phrases of their messages. Each says what to do next and owns its exit code."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum

TOO_FEW_FILES = "ran out of file descriptors; raise their limit with `ulimit -n`, or with `ulimits` under [container]"


class ExitCode(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    ENVIRONMENT = 3
    BUILD = 4


class GpumatrixError(Exception):
    exit_code: int = ExitCode.ENVIRONMENT


class UsageError(GpumatrixError):
    """The command line or the manifest is wrong."""

    exit_code = ExitCode.USAGE


class Unavailable(GpumatrixError):
    """This machine cannot do what was asked."""

    exit_code = ExitCode.ENVIRONMENT


class BuildFailed(GpumatrixError):
    """The image, the build or a prepare step failed."""

    exit_code = ExitCode.BUILD


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Returns the second half of a message about an unknown name: the nearest names, or else the choices."""
    from difflib import get_close_matches

    names = list(dict.fromkeys(known))
    by_lower = {name.lower(): name for name in names}
    if near := get_close_matches(wrong[:199].lower(), by_lower, n=3):  # from 200 on, it passes over common letters
        return f"did you mean {' or '.join(repr(by_lower[name]) for name in near)}?"
    if not names:
        return "none is declared"
    return f"choose from {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    if noun.endswith("ry"):
        return f"{count} {noun[:-1]}ies"
    return f"{count} {noun}es" if noun.endswith("ch") else f"{count} {noun}s"


def listed(words: Iterable[str]) -> str:
    """Joins the words as in "a, b and c"."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def find_remedy(remedies: Mapping[str, str], text: str, flags: int = 0) -> str | None:
    """Returns the remedy of the first regular expression that matches the text."""
    return next((remedy for pattern, remedy in remedies.items() if re.search(pattern, text, flags)), None)


def from_os_error(error: OSError) -> Unavailable:
    import errno

    where = f" ({error.filename})" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Unavailable(
            f"the disk is full{where}; free space with `gpumatrix clean --all`, "
            "or use another disk with GPUMATRIX_CACHE and --out"
        )
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return Unavailable(f"gpumatrix {TOO_FEW_FILES}")
    return Unavailable(
        f"{error.strerror or error}{where}; check that path, or move the cache and the results "
        "with GPUMATRIX_CACHE and --out"
    )
