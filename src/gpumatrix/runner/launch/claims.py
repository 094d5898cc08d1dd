"""The old name of `gpus`."""

from gpumatrix.runner.launch.gpus import DeviceReserver, Reservation, TooFewHealthy

__all__ = ["Claims", "Reservation", "TooFewHealthy"]
Claims = DeviceReserver
