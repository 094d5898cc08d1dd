from gpumatrix.results.runs.merging import still_owed

__all__ = ["still_owed"]
