from gpumatrix.nox import register

register(__file__)
