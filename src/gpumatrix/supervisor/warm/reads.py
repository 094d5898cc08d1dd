"""Notes the variables that imports read and write, in Python and in C."""

from __future__ import annotations

import ctypes
import os
import resource
import sys

from .variables import RANKS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

_NAMES_SIZE = 1 << 16  # as in getenv.c
_SWEEPERS = {"tqdm.utils": "TQDM_"}  # modules that go through all variables only for those that start so
_ENVIRON: Any = type(os.environ)
_libc = ctypes.CDLL(None)


class Reads:
    """Collects from `start` until `stop`. Each `take` returns what has happened since the last."""

    def __init__(self) -> None:
        self._sees_c = hasattr(_libc, "gpumatrix_size")  # there was a compiler for getenv.c
        self._size = ctypes.c_int.in_dll(_libc, "gpumatrix_size") if self._sees_c else ctypes.c_int()
        self._reads: dict[str, str | None] = {}
        self._writes: dict[str, str | None] = {}
        self._sweeps: set[str] = set()
        self._swept: list[Any] = []  # the names that a sweep is about to read, the next one last
        self._children = 0
        self._copied: set[str] = set()  # the variables whose values a sweep over all of them has read
        self._is_sweep_known = False
        self.defaults: set[str] = set()  # variables that `setdefault` has been called for
        self._originals = {name: getattr(_ENVIRON, f"__{name}__") for name in ("getitem", "setitem", "delitem", "iter")}

    def start(self) -> None:
        original = self._originals

        def getitem(env: Any, name: Any) -> Any:
            if self._swept[-1:] == [name]:
                self._copied.update([] if self._is_sweep_known else [os.fsdecode(name)])
                self._swept.pop()
            elif isinstance(name, (str, bytes)):
                self.defaults.update([os.fsdecode(name)] if sys._getframe(1).f_code.co_name == "setdefault" else [])
                self._note_read(os.fsdecode(name))
            return original["getitem"](env, name)

        def setitem(env: Any, name: Any, value: Any) -> None:
            original["setitem"](env, name, value)
            self._writes[os.fsdecode(name)] = os.fsdecode(value)

        def delitem(env: Any, name: Any) -> None:
            original["delitem"](env, name)
            self._writes[os.fsdecode(name)] = None

        def iterate(env: Any) -> Iterator[Any]:
            names = list(original["iter"](env))
            self._swept = names[::-1]
            self._note_sweep()
            return iter(names)

        self._size.value, self._children = 0, _work_of_children()
        self._set_methods({"getitem": getitem, "setitem": setitem, "delitem": delitem, "iter": iterate})

    def stop(self) -> None:
        self._size.value = -1
        self._set_methods(self._originals)

    def take(self) -> tuple[dict[str, str | None], dict[str, str | None], set[str]]:
        """Returns the variables that were read and written, and the starts of names of which any may have been read."""
        if size := self._size.value:
            names = ctypes.string_at(_libc.gpumatrix_names, min(size, _NAMES_SIZE))
            for name in os.fsdecode(names).split("\0"):
                self._note_read(name)
            self._size.value = 0
        children = _work_of_children()
        if size >= _NAMES_SIZE or children != self._children or not self._sees_c:
            self._sweeps.add("")
        if children == self._children:  # otherwise they were copied for a child
            for name in self._copied.intersection(RANKS):
                self._note_read(name)
        self._copied.clear()
        taken = self._reads, self._writes, self._sweeps
        self._reads, self._writes, self._sweeps, self._children = {}, {}, set(), children
        return taken

    def _note_read(self, name: str) -> None:
        if name not in self._writes:
            self._reads.setdefault(name, value_of(name))

    def _note_sweep(self) -> None:
        frames = [sys._getframe(2), sys._getframe(3)]  # that of the caller, or of its mapping's view
        prefixes = (_SWEEPERS.get(frame.f_globals.get("__name__", "")) for frame in frames)
        self._sweeps.add(prefix := next(filter(None, prefixes), ""))
        self._is_sweep_known = bool(prefix)

    @staticmethod
    def _set_methods(methods: dict[str, Any]) -> None:
        for name, method in methods.items():
            setattr(_ENVIRON, f"__{name}__", method)


def value_of(name: str) -> str | None:
    """Reads a variable unnoticed."""
    value = vars(os.environ)["_data"].get(os.fsencode(name))
    return None if value is None else os.fsdecode(value)


def current() -> dict[str, str]:
    """All variables, read unnoticed."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in vars(os.environ)["_data"].items()}


def set_in_c() -> dict[str, str]:
    """The variables that a library has set behind Python's back."""
    entries, known, found = ctypes.POINTER(ctypes.c_char_p).in_dll(_libc, "environ"), current(), {}
    for index in range(sys.maxsize):
        if entries[index] is None:
            break
        name, _, value = os.fsdecode(entries[index]).partition("=")
        if known.get(name) != value:
            found[name] = value
    return found


def _work_of_children() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
