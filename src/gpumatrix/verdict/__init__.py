"""Events in, result out. Nothing here touches a process, a file or a clock, or names a framework or a launcher."""

from gpumatrix.verdict.attempt.state import AttemptState
from gpumatrix.verdict.judge import judge, judge_launch
from gpumatrix.verdict.ledger.ledger import Ledger
from gpumatrix.verdict.session import SessionFacts, SessionVerdict, judge_session

__all__ = ["AttemptState", "Ledger", "SessionFacts", "SessionVerdict", "judge", "judge_launch", "judge_session"]
