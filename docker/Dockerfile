# The built-in image: compilers, Open MPI, UCX, googletest, debuggers and pytest. One image serves every SM.
#
# gpumatrix installs constraints/cpp.conda.txt on the host and hands it over as toolchain.tar. The build itself
# therefore needs no network, and no proxy, mirror or certificate of the host can stay in the image.
ARG BASE=debian:12.11-slim
FROM ${BASE}
ENV PATH=/opt/gpumatrix/bin:/usr/local/nvidia/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ADD toolchain.tar /opt/gpumatrix/
