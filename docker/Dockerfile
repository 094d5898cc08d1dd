# The built-in image: compilers, Open MPI, UCX, googletest, debuggers and pytest. One image serves every SM.
#
# GPUMATRIX_TOOLCHAIN is the system of constraints/base-image.txt with the packages of constraints/ in /opt/gpumatrix,
# which is on its PATH; for sessions with `stage = "torch"` it has torch and transformers too. gpumatrix installs those
# packages on the host and imports them, so no proxy, mirror or certificate of the host can stay in the image.
#
# Further steps go below. On some storage drivers each, even an ENV, costs seconds to compare all of the image's files.
ARG GPUMATRIX_TOOLCHAIN
FROM ${GPUMATRIX_TOOLCHAIN}
