"""What a project's earlier runs have shown. It may order work and set limits, and never decides a verdict."""

from gpumatrix.results.history.store import LaunchKey, RunHistory

__all__ = ["LaunchKey", "RunHistory"]
