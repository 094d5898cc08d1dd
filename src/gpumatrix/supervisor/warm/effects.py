"""What an import does besides making its module. A server notes that, and each fork repeats it at its own import."""

from __future__ import annotations

import os
import sys
import warnings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator, Tuple

    Effect = Tuple[Any, ...]  # a function, and its arguments

_new_ids: dict[object, Any] = {}  # in a fork, by the server's


class Logging:
    """The loggers' levels and the handlers, as they are before an import."""

    def __init__(self) -> None:
        self._levels, self._handlers = self._look()

    def changes(self) -> Iterator[Effect]:
        levels, handlers = self._look()
        for logger, level in levels.items():
            if level != self._levels.get(logger, 0):
                yield logger.setLevel, level
        for handler in handlers - self._handlers:
            for name in ("stdout", "stderr"):
                if vars(handler).get("stream") is getattr(sys, name):
                    yield bind_handler, handler, name

    @staticmethod
    def _look() -> tuple[dict[Any, int], set[Any]]:
        if not (logging := sys.modules.get("logging")):
            return {}, set()
        loggers = (each for each in logging.root.manager.loggerDict.values() if isinstance(each, logging.Logger))
        return {each: each.level for each in loggers}, {each() for each in logging._handlerList} - {None}


def bind_handler(handler: Any, stream: str) -> None:
    handler.stream = getattr(sys, stream)


def renew_pid(namespace: dict[str, Any], name: str) -> None:
    namespace[name] = os.getpid()


def renew_id(namespace: dict[str, Any], name: str, old: Any) -> None:
    """Gives a name its own random UUID, in the form that it has."""
    new = _new_ids.setdefault(old, type(old)(bytes=os.urandom(16), version=4))
    namespace[name] = new if namespace[name] is old else new.hex if namespace[name] == old.hex else str(new)


def warn(message: Warning, place: tuple[str, int, str] | None) -> None:
    frame: Any = sys._getframe()
    while place is None and frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("warm.", "importlib", "_frozen_importlib")):
            place = frame.f_code.co_filename, frame.f_lineno, module
        frame = frame.f_back
    file, line, module = place or ("<unknown>", 0, "unknown")
    warnings.warn_explicit(message, type(message), file, line, module, registry={})


def add_filter(entry: Any, append: bool) -> None:
    action, message, category, module, line = entry
    patterns = [getattr(each, "pattern", each) or "" for each in (message, module)]
    if any(patterns):
        warnings.filterwarnings(action, patterns[0], category, patterns[1], line, append)
    else:
        warnings.simplefilter(action, category, line, append)


def add_to_path(folder: str, is_first: bool) -> None:
    sys.path.insert(0 if is_first else len(sys.path), folder)


class PathAfter:
    """Within this block, sys.path is as these imports leave it. setuptools finds its vendored packages only so."""

    def __init__(self, records: list[Any]) -> None:
        self._added = [
            arguments for record in records for effect, *arguments in record.effects if effect is add_to_path
        ]

    def __enter__(self) -> None:
        self._before = list(sys.path)
        for arguments in self._added:
            add_to_path(*arguments)

    def __exit__(self, *_: object) -> None:
        sys.path[:] = self._before


def write(fd: int, data: bytes) -> None:
    print(data.decode(errors="replace"), end="", file=sys.stdout if fd == 1 else sys.stderr)
