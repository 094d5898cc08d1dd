"""The old name of `gpus`."""

from gpumatrix.runner.launch.gpus import blame_on_environment, blame_on_gpus, gpu_notes

__all__ = ["blame_on_environment", "blame_on_gpus", "gpu_notes"]
