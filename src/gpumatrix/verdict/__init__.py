"""Events in, result out. Nothing here touches a process, a file or a clock."""

from gpumatrix.verdict.history import WATCHED, WATCHED_IN_COMMANDS, History
from gpumatrix.verdict.judge import judge

__all__ = ["WATCHED", "WATCHED_IN_COMMANDS", "History", "judge"]
