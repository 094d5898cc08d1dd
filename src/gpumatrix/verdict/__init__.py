"""Events in, result out. Nothing here touches a process, a file or a clock, or names a framework or a launcher."""

from typing import TYPE_CHECKING

from gpumatrix import _released
from gpumatrix.verdict.history import History
from gpumatrix.verdict.judge import judge
from gpumatrix.verdict.session import SessionFacts, SessionVerdict, judge_session

__all__ = ["History", "SessionFacts", "SessionVerdict", "judge", "judge_session"]

if not TYPE_CHECKING:
    __getattr__ = _released.moved_names(__name__)
