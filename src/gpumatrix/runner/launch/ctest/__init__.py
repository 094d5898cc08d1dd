"""Runs a `ctest` launch: lists CTest's tests, and starts each as a launch of its own. gpumatrix.ctest decides."""
