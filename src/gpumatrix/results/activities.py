from gpumatrix.results.progress import Activity, activity

__all__ = ["Activity", "activity"]
