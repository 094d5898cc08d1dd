# The built-in image: compilers, Open MPI, UCX, googletest, debuggers and pytest. One image serves every SM.
#
# GPUMATRIX_TOOLCHAIN is the system of constraints/base-image.txt with the packages of constraints/ in /opt/gpumatrix;
# for sessions with `stage = "torch"` it has torch and transformers too. gpumatrix installs those packages on the host
# and imports them, so no proxy, mirror or certificate of the host can stay in the image.
ARG GPUMATRIX_TOOLCHAIN
FROM ${GPUMATRIX_TOOLCHAIN}
ENV PATH=/opt/gpumatrix/bin:/usr/local/nvidia/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
