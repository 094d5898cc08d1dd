"""Reads gpumatrix.toml and checks it once, so that nothing later has to."""

import codecs
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from math import prod
from pathlib import Path
from typing import Any

from gpumatrix import placeholders
from gpumatrix.errors import UsageError, suggest
from gpumatrix.placeholders import FOLDERS
from gpumatrix.schema import Invalid, toml_name
from gpumatrix.tables import AXES, MANIFEST, WAIVERS, LaunchTable, Manifest, Suite, Waiver

FILE_NAME = "gpumatrix.toml"
MAX_BYTES = 2 << 20
MAX_SESSIONS = 10_000
MAX_LAUNCHES = 100_000

_LAUNCH_TEXTS = ("gtest", "pytest", "command", "junit", "filter", "args", "env", "cwd", "mpirun_args", "must_pass")
_RESULT_ENDINGS = (".json", ".xml", ".html", ".log")
_BEFORE_THE_BUILD = ("source", "models", "project", "cache", *AXES)
_STEP_TEXTS = ("run", "env", "inputs", "requires", "cwd")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise UsageError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB; use axes instead of repeating")
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(re.sub(r"\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig")))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; `gpumatrix init` starts a manifest") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}; mend that place") from None


def parse_manifest(data: dict[str, Any], origin: str) -> Manifest:
    try:
        manifest: Manifest = replace(MANIFEST.read(data, ""), origin=origin)
        _check_size(manifest)
        _check_environment(manifest)
        _check_steps(manifest)
        for name, suite in manifest.suites.items():
            _check_suite(manifest, suite, f"suites.{name}")
    except Invalid as error:
        raise UsageError(f"{origin}: {error}") from None
    return manifest


def read_manifest(path: Path) -> Manifest:
    return parse_manifest(read_toml(path), str(path))


def read_waivers(path: Path) -> tuple[Waiver, ...]:
    data = read_toml(path)
    if unknown := data.keys() - {"waivers"}:
        raise UsageError(f"{path}: unknown key {min(unknown)!r}; this file holds only [[waivers]]")
    return tuple(WAIVERS.read(data.get("waivers", []), f"{path}: waivers"))


def json_schema() -> dict[str, Any]:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": FILE_NAME, **MANIFEST.schema}


def steps_in_order(manifest: Manifest, names: Iterable[str]) -> list[str]:
    """The named prepare steps and all that they need, each after its needs."""
    graph: dict[str, tuple[str, ...]] = {}
    pending = list(names)
    for name in pending:
        if name not in graph:
            graph[name] = manifest.prepare[name].needs
            pending += graph[name]
    return list(TopologicalSorter(graph).static_order())


def _check_size(manifest: Manifest) -> None:
    if not manifest.suites:
        raise Invalid("suites", "there is none; add a [suites.NAME] table with launches")
    sessions = launches = 0
    for suite in manifest.suites.values():
        combinations = prod(len(getattr(suite, axis)) or 1 for axis in AXES)
        sessions += combinations
        launches += combinations * sum(len(launch.ranks) or 1 for launch in suite.launches)
    for what, number, limit in (("sessions", sessions, MAX_SESSIONS), ("launches", launches, MAX_LAUNCHES)):
        if number > limit:
            raise Invalid("suites", f"they make {number} {what}, past the limit of {limit}; shorten the axes")


def _check_environment(manifest: Manifest) -> None:
    image, container = manifest.image, manifest.container
    if image.name and image.dockerfile:
        raise Invalid("image", "both 'name' and 'dockerfile' are set; keep one")
    if not image.dockerfile and (image.target or image.context or image.build_args):
        raise Invalid("image", "'target', 'context' and 'build-args' belong to a Dockerfile; add 'dockerfile'")
    if not re.fullmatch(r"\d+ ?([kmg]i?)?b?", container.shm_size.lower()):
        raise Invalid("container.shm-size", f'{container.shm_size!r} is not a size; write one such as "4g"')
    for index, mount in enumerate(container.mounts):
        _check_placeholders(mount, ("from_", "to"), (*FOLDERS, "sm"), f"container.mounts[{index}]")
        if not mount.to.startswith(("/", "{")):
            raise Invalid(f"container.mounts[{index}].to", f"{mount.to!r} is not absolute; start it with '/'")
    _check_placeholders(manifest.project, ("env", "path"), (*FOLDERS, "sm"), "project")
    for name, transport in manifest.transports.items():
        _check_placeholders(transport, ("env",), (*FOLDERS, *AXES, "out", "ranks"), f"transports.{name}")
        _check_placeholders(transport, ("built",), (*FOLDERS, *AXES), f"transports.{name}")


def _check_steps(manifest: Manifest) -> None:
    _check_placeholders(manifest.build, ("run", "env", "inputs"), (*FOLDERS, *AXES), "build")
    for name, step in manifest.prepare.items():
        _check_placeholders(step, _STEP_TEXTS, (*FOLDERS, *AXES, "out", "ranks"), f"prepare.{name}")
        _check_placeholders(step, ("requires",), _BEFORE_THE_BUILD, f"prepare.{name}")
        _check_known(step.needs, manifest.prepare, "prepare step", f"prepare.{name}.needs")
    try:
        steps_in_order(manifest, manifest.prepare)
    except CycleError as error:
        raise Invalid("prepare", f"{' -> '.join(error.args[1])} need each other; remove one 'needs'") from None


def _check_suite(manifest: Manifest, suite: Suite, where: str) -> None:
    _check_known(suite.transport, manifest.transports, "transport", f"{where}.transport")
    _check_known(suite.needs, manifest.prepare, "prepare step", f"{where}.needs")
    if suite.unavailable:
        return
    if not suite.launches:
        raise Invalid(f"{where}.launches", "there is none; add a launch")
    for axis in AXES:
        for value, times in Counter(getattr(suite, axis)).items():
            if times > 1:
                raise Invalid(f"{where}.{axis}", f"{value!r} is listed twice, so two sessions share a name; remove one")
    known = (*FOLDERS, *(axis for axis in AXES if getattr(suite, axis)), "out", "ranks")
    _check_placeholders(suite, ("env",), known, where)
    for index, launch in enumerate(suite.launches):
        _check_launch(manifest, suite, launch, f"{where}.launches[{index}]")
        _check_placeholders(launch, (*_LAUNCH_TEXTS, "requires"), known, f"{where}.launches[{index}]")
    _check_shared_texts(manifest, suite, known, where)


def _check_shared_texts(manifest: Manifest, suite: Suite, known: Collection[str], where: str) -> None:
    """What the suite takes from other tables may name only the axes that it has."""
    needs = [*suite.needs, *(name for launch in suite.launches for name in launch.needs)]
    shared: dict[str, object] = {
        "project": (manifest.project.env, manifest.project.path),
        "container.mounts": [(mount.from_, mount.to) for mount in manifest.container.mounts],
        "build": (manifest.build.run, manifest.build.env, manifest.build.inputs) if suite.build else (),
    }
    for name in suite.transport:
        shared[f"transports.{name}"] = (manifest.transports[name].env, manifest.transports[name].built)
    for name in steps_in_order(manifest, needs):
        shared[f"prepare.{name}"] = [getattr(manifest.prepare[name], each) for each in _STEP_TEXTS]
    for owner, value in shared.items():
        for axis in sorted(placeholders.used(value) - set(known)):
            remedy = f"add '{axis}' to it" + (", or 'build = false'" if owner == "build" else "")
            raise Invalid(where, f"{owner} uses {{{axis}}}, which this suite does not list; {remedy}")


def _check_launch(manifest: Manifest, suite: Suite, launch: LaunchTable, where: str) -> None:
    direct = launch.start == "direct" or not launch.ranks
    programs = [kind for kind in ("gtest", "pytest", "command") if getattr(launch, kind)]
    conflicts = {
        "its folder would replace a result file; choose another name": launch.name.endswith(_RESULT_ENDINGS),
        "give exactly one of 'gtest', 'pytest' and 'command'": len(programs) != 1,
        "'workers' is for pytest; remove it": launch.workers and not launch.pytest,
        "'workers' and several 'ranks' would deadlock; keep one": launch.workers
        and not direct
        and launch.ranks != (1,),
        "'junit' is for a 'command', as gtest and pytest report by themselves; remove it": launch.junit
        and not launch.command,
        "'filter' is for gtest and pytest; put it in the 'command'": launch.filter and launch.command,
        "'mpirun-args' needs mpirun; add 'ranks' and leave 'start' out": launch.mpirun_args and direct,
        "start = \"mpirun\" needs a number of processes; add 'ranks'": launch.start == "mpirun" and not launch.ranks,
    }
    for problem, found in conflicts.items():
        if found:
            raise Invalid(f"{where} ({launch.name!r})", problem)
    _check_placeholders(launch, ("requires",), (*_BEFORE_THE_BUILD, "ranks"), where)
    _check_known(launch.needs, manifest.prepare, "prepare step", f"{where}.needs")
    for axis in AXES:
        _check_known(getattr(launch.when, axis), getattr(suite, axis), f"{axis} of this suite", f"{where}.when.{axis}")


def _check_known(names: Iterable[str], known: Collection[str], what: str, where: str) -> None:
    for name in names:
        if name not in known:
            raise Invalid(where, f"{name!r} is no declared {what}; {suggest(name, known)}")


def _check_placeholders(table: object, attributes: Iterable[str], known: Collection[str], where: str) -> None:
    for attribute in attributes:
        for name in sorted(placeholders.used(getattr(table, attribute)) - set(known)):
            remedy = f"list '{name}' on the suite." if name in AXES and "ranks" in known else suggest(name, known)
            raise Invalid(
                f"{where}.{toml_name(attribute)}",
                f"unknown placeholder {{{name}}}; {remedy} (A literal is written {{{{{name}}}}}.)",
            )
