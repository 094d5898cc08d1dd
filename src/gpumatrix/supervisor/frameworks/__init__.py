"""Has each rank tell of its tests as they run: a listener for each framework that can, and their table."""

from __future__ import annotations

from .base import Listener
from .catch2_listener import Catch2Listener
from .doctest_listener import DoctestListener
from .gtest_listener import GtestListener
from .python import PytestListener, UnittestListener

LISTENERS: dict[str, Listener] = {
    "gtest": GtestListener(),
    "pytest": PytestListener(),
    "unittest": UnittestListener(),
    "catch2": Catch2Listener(),
    "doctest": DoctestListener(),
}
