from gpumatrix.results.history.store import RECENT

__all__ = ["RECENT"]
