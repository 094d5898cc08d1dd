"""Has each rank tell of its tests as they run: one module for each framework that can, and their table."""

from __future__ import annotations

from .base import Additions, Listener, Listening
from .gtest import GtestListener
from .pytest import PytestListener

__all__ = ["LISTENERS", "Additions", "Listener", "Listening"]

LISTENERS: dict[str, Listener] = {"gtest": GtestListener(), "pytest": PytestListener()}
