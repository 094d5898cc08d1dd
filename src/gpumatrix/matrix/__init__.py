"""Expands a manifest's axes into sessions, and selects among them."""

from gpumatrix.matrix.expansion import expand, session_at
from gpumatrix.matrix.selection import Selection, passed_over, select
from gpumatrix.matrix.sessions import Launch, Session

__all__ = ["Launch", "Selection", "Session", "expand", "passed_over", "select", "session_at"]
