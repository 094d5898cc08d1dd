"""Events in, result out. Nothing here touches a process, a file or a clock, or names a framework or a launcher."""

from gpumatrix.verdict.history import History
from gpumatrix.verdict.judge import judge, judge_launch
from gpumatrix.verdict.ledger import Ledger
from gpumatrix.verdict.session import SessionFacts, SessionVerdict, judge_session

__all__ = ["History", "Ledger", "SessionFacts", "SessionVerdict", "judge", "judge_launch", "judge_session"]
