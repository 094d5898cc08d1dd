"""Hooks into Python's imports. With this file's name, `warnings` passes over its frames as over those of importlib."""

from __future__ import annotations

import builtins
import sys

from .records import bootstrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Protocol

    class Loader(Protocol):
        def note_search(self, name: str) -> None: ...
        def note_imports(self, *names: str) -> None: ...
        def enter(self, spec: Any) -> None: ...
        def leave(self) -> None: ...


__tracebackhide__ = True  # for pytest


class Tracing:
    """Tells a loader of every import while it `is_on`. A library may hold on to a hook after that."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._is_on = loader, False
        self._import, self._load, self._find = builtins.__import__, bootstrap._load_unlocked, bootstrap._find_and_load

    def __enter__(self) -> None:
        self._is_on = True
        builtins.__import__ = self._on_statement
        bootstrap._load_unlocked, bootstrap._find_and_load = self._on_load, self._on_call
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        self._is_on = False
        sys.meta_path.remove(self)
        bootstrap._load_unlocked, bootstrap._find_and_load = self._load, self._find
        builtins.__import__ = self._import

    @property
    def is_in_place(self) -> bool:
        return bool(builtins.__import__ == self._on_statement)

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if path is None and self._is_on:
            self._loader.note_search(name)

    def _on_statement(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        module = self._import(name, globals, locals, fromlist, level)
        if self._is_on:
            full = bootstrap._resolve_name(name, bootstrap._calc___package__(globals), level) if level else name
            self._loader.note_imports(full, *(f"{full}.{each}" for each in fromlist or ()))
        return module

    def _on_call(self, name: str, *rest: Any) -> Any:
        module = self._find(name, *rest)
        self._loader.note_imports(name)
        return module

    def _on_load(self, spec: Any) -> Any:
        self._loader.enter(spec)
        try:
            return self._load(spec)
        finally:
            self._loader.leave()


def before_each_import(hook: Callable[[str], None]) -> Callable[[], None]:
    """Has the hook called before a module is looked for. Returns the function that ends this."""
    original = bootstrap._find_and_load

    def find_and_load(name: str, *rest: Any) -> Any:
        hook(name)
        try:
            return original(name, *rest)
        except BaseException as error:
            if error.__traceback__:  # Python drops importlib's frames only where they follow each other
                error.__traceback__ = error.__traceback__.tb_next
            raise

    bootstrap._find_and_load = find_and_load
    return lambda: setattr(bootstrap, "_find_and_load", original)
