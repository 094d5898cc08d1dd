from gpumatrix.reports.wording import conclusion, is_red, state, why_red

__all__ = ["conclusion", "is_red", "state", "why_red"]
