"""Notes what this process imports, for the plans of warm start. A warm process also checks here that it was right."""

from __future__ import annotations

import os
import sys

# Bound before a test can put mocks in their place.
from marshal import loads
from os import fsdecode, getpid
from time import sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

    from gpumatrix.supervisor.plugin.site import gpumatrix_process as process
else:
    import gpumatrix_process as process

TEMPORARY = "\0tmp"  # as in warm/wire.py
hidden: dict[str, Any] = {}  # the modules that a server has loaded, and that the program has not imported yet
_open = open
_environment: dict[bytes, bytes] = vars(os.environ)["_data"]
_last_seen: dict[bytes, bytes] = {}
_importing: dict[str, object] = vars(sys.modules["_frozen_importlib"])["_module_locks"]
_steps: dict[Any, tuple[str, ...]] = {}  # each with the modules that were being imported at that time
_settings: dict[str, Any] = {}
_follower = 0  # the pid of the process, until it has told of its imports
has_long_plan = False  # its server also has what its first test imports
_is_in_first_test = False


def start() -> None:
    global _follower, _is_in_first_test
    _follower, _is_in_first_test = getpid(), False
    _steps.clear()
    _settings.clear()
    _last_seen.clear()
    _last_seen.update(_environment)


def _stop() -> None:
    global _follower
    _follower = 0


def note_failure() -> None:
    """Such a process teaches nothing, and is not asked for the imports that it has not come to."""
    if _follower == getpid() and process.stand_in:
        process.tell("imports-end")
    _stop()


def note_first_warm_import() -> None:
    process.tell("imports-begin")


def note_last_warm_import() -> None:
    """Has the supervisor look at the project's code that has run so far."""
    if process.ask("imports-end", code=_own_code(last=None)).get("is_doubted"):
        _wait_for_end()


def settings() -> dict[str, Any]:
    """What warm/starts.py has written for this launch."""
    if not _settings:
        try:
            with _open(f"{process.FOLDER}/warm", "rb") as file:
                _settings.update(loads(file.read()))
        except OSError:
            return {}
    return _settings


def note(module: str) -> None:
    """Call this when a module is looked for. It counts if it is there in the end."""
    if not _follower:
        return
    if _environment != _last_seen:
        for name in {name for name, _ in _environment.items() ^ _last_seen.items()}:
            value, folder = _environment.get(name), _environment.get(b"TMPDIR")
            value = value.replace(folder, TEMPORARY.encode()) if value and folder else value
            _steps.pop(step := (fsdecode(name), None if value is None else fsdecode(value)), None)
            _steps[step] = ()
        _last_seen.clear()
        _last_seen.update(_environment)
    if module not in sys.modules:
        _steps.pop(module, None)
        _steps[module] = tuple(_importing)


def end_collection(tests: Iterable[str], have_all_worked: bool) -> None:
    """`tests` describes what was collected. A fork must have all that a fresh process had, since it sees more."""
    global _follower, _is_in_first_test
    if _follower != getpid() or _is_in_first_test or not settings():
        return
    if process.ask("collected", tests=list(tests)).get("is_doubted"):
        _wait_for_end()
    if not has_long_plan or not have_all_worked:
        check(have_all_worked)
    if have_all_worked and settings()["has_long_plans"]:
        _follower, _is_in_first_test = getpid(), True


def check(have_all_worked: bool = True) -> None:
    """Call this before the process gives its first result. Only the first call counts.

    By now a warm process must have asked for all that its server has loaded: one module can change another.
    """
    if _follower != getpid() or not settings():
        return
    _stop()
    specs = {name: _spec_for(name) for name in list(_steps) if name in sys.modules}
    installed = {name for name, spec in specs.items() if spec and is_installed(spec, _settings["own"])}
    installed -= {name for name in installed if type(specs[name].loader).__name__ == "AssertionRewritingHook"}
    if not (third_party := [name for name in specs if name in installed and _is_third_party(specs[name])]):
        return  # such as a worker that has had no task
    if unused := list(filter(is_hidden_third_party, hidden)):
        doubt(f"it does not import {min(unused, key=len)}, as it did before", min(unused, key=len))
    steps = [step for step in _steps if step in installed or not isinstance(step, str)]
    code = _own_code(third_party[-1])
    process.tell("imports", steps=steps, code=code, have_all_worked=have_all_worked, is_long=_is_in_first_test)


def _own_code(last: str | None) -> dict[str, bool]:
    """The project's files that had begun to run by that import, or by now, and whether each had come to its end."""
    modules, files, begun = list(sys.modules), {}, _steps[last] if last else ()
    ended = set(modules[: modules.index(last)] if last else modules)  # Python moves each to the end once it has run
    for name in ended.union(begun).intersection(modules):
        file = namespace_of(module := sys.modules[name]).get("__file__")
        if isinstance(file, str) and _is_own_file(file):
            files[file] = name in ended and not getattr(_spec_of(module), "_initializing", False)
    return files


def doubt(why: str, module: str) -> None:
    """Never returns: the supervisor ends the attempt, and that is made again with fresh processes."""
    process.ask("doubt", why=why, module=module, fork=process.stand_in[0] if process.stand_in else 0)
    _wait_for_end()


def _wait_for_end() -> None:
    while True:
        sleep(60)


def is_hidden_third_party(name: str) -> bool:
    return _is_third_party(_spec_of(hidden[name]))


def is_installed(spec: Any, own_folders: tuple[str, ...]) -> bool:
    """Whether a module is a third party's or Python's own."""
    places = [spec.origin] if spec.has_location else spec.submodule_search_locations or ()
    return all(_is_installed_file(place, own_folders) for place in places)


def is_own_function(function: Any) -> bool:
    return _is_own_file(function.__code__.co_filename)


def _is_own_file(file: str) -> bool:
    return "/supervisor/" not in file and not _is_installed_file(file, settings().get("own", ()))


def _is_installed_file(file: str, own_folders: tuple[str, ...]) -> bool:
    if "-packages/" not in file:
        return process.is_standard(file)
    return not any(file == folder or file.startswith(f"{folder}/") for folder in own_folders)


def _is_third_party(spec: Any) -> bool:
    return bool(spec) and "-packages/" in str(spec.origin)


def _spec_for(name: str) -> Any:
    """A module that has put another object in its place goes by its package."""
    return _spec_of(sys.modules.get(name)) or ("." in name and _spec_for(name.rpartition(".")[0]))


def _spec_of(module: Any) -> Any:
    return namespace_of(module).get("__spec__")


def namespace_of(module: Any) -> Any:
    """Asks without waking a lazy module."""
    try:
        return object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
