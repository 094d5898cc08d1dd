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
    values = sys.modules["gpumatrix_imports"].namespace_of(module)
    plain = {name: value for name, value in values.items() if type(value) in _PLAIN and str(name)[:1] != "_"}
    return {**plain, **_of_torch(values)}


def _of_torch(values: dict[str, Any]) -> dict[str, object]:
    if values.get("__name__") != "torch":
        return {}
    getters = (values.get("get_default_dtype"), getattr(values.get("_C"), "_len_torch_function_stack", None))
    return dict(zip(("default dtype", "default device"), (each and each() for each in getters)))


def changed_in(module: object, before: dict[str, object]) -> str | None:
    values = sys.modules["gpumatrix_imports"].namespace_of(module)
    of_torch = _of_torch(values) if before else {}
    for name, value in before.items():
        now = of_torch.get(name, values.get(name))
        if now is not value and (type(now) is not type(value) or now != value):
            return name
    return None


def patched_in(module: object) -> str | None:
    """A name under which the module has a mock, or a function of the project's own."""
    imports = sys.modules["gpumatrix_imports"]
    values = imports.namespace_of(module)
    for name, value in list(values.items()):
        kind = type(value)
        if kind is _FUNCTION:
            if value.__globals__ is not values and imports.is_own_function(value):
                return str(name)
        elif kind.__module__ == "unittest.mock" and hasattr(kind, "assert_called"):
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
