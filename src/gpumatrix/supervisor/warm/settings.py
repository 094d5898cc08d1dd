"""Finds what a program has changed that an import could depend on, apart from variables and files."""

from __future__ import annotations

import builtins
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable, Iterator

_FUNCTION = type(lambda: None)
_PLAIN = (bool, int, float, str)
_IMPORT = builtins.__import__


def of_module(module: Any) -> dict[str, object]:
    """Its public plain values. torch keeps its settings behind functions."""
    values = getattr(module, "__dict__", {})
    settings = {name: value for name, value in values.items() if type(value) in _PLAIN and str(name)[:1] != "_"}
    if values.get("__name__") == "torch":
        getters = (values.get("get_default_dtype"), getattr(values.get("_C"), "_len_torch_function_stack", None))
        settings.update(zip(("default dtype", "default device"), (each and each() for each in getters)))
    return settings


def changed_in(module: object, before: dict[str, object]) -> str | None:
    now = of_module(module) if before else {}
    return next((name for name, value in before.items() if now.get(name) not in (value,)), None)


def patched_in(module: object) -> str | None:
    """A name under which the module has a mock, or a function of the project's own."""
    for name, value in list(getattr(module, "__dict__", {}).items()):
        kind = type(value)
        if kind is _FUNCTION and sys.modules["gpumatrix_imports"].is_own_function(value):
            return str(name)
        if kind.__module__ == "unittest.mock" and hasattr(kind, "assert_called"):
            return str(name)
    return None


def watchers_of(modules: Iterable[str]) -> Iterator[str]:
    """Says what the program has set up that would have seen the import of these modules."""
    if builtins.__import__ is not _IMPORT:
        yield "it replaces __import__"
    coverage = getattr(sys.modules.get("coverage"), "Coverage", None)
    if measuring := coverage and coverage.current():
        options = (measuring.get_option(f"run:{name}") or () for name in ("source", "source_pkgs", "include"))
        packages = {name.partition(".")[0] for name in modules}
        for source in (each for option in options for each in option):
            if "-packages" in source or packages.intersection(source.replace(".", "/").split("/")):
                yield f"it measures the coverage of {source}"
