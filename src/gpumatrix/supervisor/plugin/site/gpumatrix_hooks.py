"""Puts hooks around functions, and calls an adapter when its module has been imported."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

__tracebackhide__ = True  # for pytest
_adapters: dict[str, Callable[[Any], None]] = {}
before_search: list[Callable[[str], None]] = []  # each gets the name of a module that is looked for


def adapt_on_import(adapters: dict[str, Callable[[Any], None]]) -> None:
    _adapters.update(adapters)
    sys.meta_path.insert(0, _AfterImport)
    for name in adapters.keys() & sys.modules.keys():
        adapters[name](sys.modules[name])


class _AfterImport:
    """A finder that lets the others find a module, and has its adapter called once it is loaded."""

    @staticmethod
    def find_spec(name: str, *arguments: Any) -> Any:
        for hook in before_search:
            hook(name)
        if name not in _adapters:
            return None
        later = sys.meta_path[sys.meta_path.index(_AfterImport) + 1 :]
        specs = (finder.find_spec(name, *arguments) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and getattr(spec.loader, "name", None) == name:  # a loader of this module alone
            around(spec.loader, "exec_module", _load_and_adapt)
        return spec


def _load_and_adapt(load: Callable[[Any], None], module: Any) -> None:
    del module.__spec__.loader.exec_module
    load(module)
    _adapters[module.__spec__.name](module)


class _Hooked:
    """Unlike a function, it stays unbound as an attribute of a class, as the builtins that it replaces do."""

    def __init__(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        self.__wrapped__, self._hook = getattr(owner, name), hook
        self.__name__, self.__module__ = name, getattr(owner, "__name__", "")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._hook(self.__wrapped__, *arguments, **options)

    def __reduce__(self) -> str:
        return self.__name__


def around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Has the hook called in a function's place, if there is such a function. It gets that before its arguments."""
    if not (original := getattr(owner, name, None)):
        return
    if not isinstance(owner, type):
        setattr(owner, name, _Hooked(owner, name, hook))
        return

    def method(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    method.__wrapped__ = original  # type: ignore[attr-defined]
    setattr(owner, name, method)
