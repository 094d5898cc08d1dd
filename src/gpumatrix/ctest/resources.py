"""Gives a test the resources that its RESOURCE_GROUPS ask for, out of those that a spec file lists."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

GROUP_COUNT = "CTEST_RESOURCE_GROUP_COUNT"
GPUS = "gpus"  # the usual name of that type

Resources = Mapping[str, Mapping[str, int]]  # the slots, by type and id


class Requirement(NamedTuple):
    group: int
    type: str
    slots: int


class NoResources(Exception):
    """CTest would not start the test."""


def read_spec(path: str, text: str | None) -> Resources:
    if text is None:
        raise NoResources(f"the resource spec file {path} does not exist")
    try:
        spec = json.loads(text)
        if (spec["version"]["major"], spec["version"]["minor"]) != (1, 0):
            raise NoResources(f"gpumatrix knows only version 1.0 of the resource spec file {path}")
        (local,) = spec["local"] or [{}]
        return {kind: {each["id"]: int(each.get("slots", 1)) for each in listed} for kind, listed in local.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise NoResources(f"the resource spec file {path} is not valid") from None


def allocate(requirements: Sequence[Requirement], resources: Resources) -> dict[str, str]:
    """Returns the variables that tell a test of its resources, while no other test has any."""
    allocated: dict[int, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by group and type
    for kind in sorted({each.type for each in requirements}):
        wanted = sorted((each for each in requirements if each.type == kind), key=lambda each: -each.slots)
        ids = _pack([each.slots for each in wanted], dict(sorted(resources.get(kind, {}).items())))
        if ids is None:
            raise NoResources(f"its RESOURCE_GROUPS need more {kind} than the resource spec file has")
        for requirement, resource in zip(wanted, ids, strict=True):
            allocated[requirement.group][kind].append(f"id:{resource},slots:{requirement.slots}")
    variables = {GROUP_COUNT: str(len(allocated))}
    for group, by_type in allocated.items():
        variables[f"CTEST_RESOURCE_GROUP_{group}"] = ",".join(by_type)
        variables |= {f"CTEST_RESOURCE_GROUP_{group}_{kind.upper()}": ";".join(each) for kind, each in by_type.items()}
    return variables


def _pack(wanted: Sequence[int], free: dict[str, int]) -> list[str] | None:
    """Returns an id for each number of slots. As in CTest, the resource with the most free slots is tried first."""
    if not wanted:
        return []
    if sum(wanted) > sum(free.values()):
        return None
    for slots in sorted({each for each in free.values() if each >= wanted[0]}, reverse=True):
        resource = next(name for name, each in free.items() if each == slots)
        if (rest := _pack(wanted[1:], free | {resource: slots - wanted[0]})) is not None:
            return [resource, *rest]
    return None
