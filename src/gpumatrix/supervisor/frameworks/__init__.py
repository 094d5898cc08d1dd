"""Has each rank tell of its tests as they run: one module for each framework that can, and their table."""

from __future__ import annotations

from .base import CommandAdditions, Listener, RankContext
from .catch2.listener import Catch2Listener
from .doctest.listener import DoctestListener
from .gtest.listener import GtestListener
from .python import PytestListener, UnittestListener

__all__ = ["LISTENERS", "CommandAdditions", "Listener", "RankContext"]

LISTENERS: dict[str, Listener] = {
    "gtest": GtestListener(),
    "pytest": PytestListener(),
    "unittest": UnittestListener(),
    "catch2": Catch2Listener(),
    "doctest": DoctestListener(),
}
