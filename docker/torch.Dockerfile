# The built-in image's second stage: torch and transformers. Only sessions with `stage = "torch"` wait for it.
#
# toolchain.tar holds what constraints/torch*.txt add: a CPU build of torch without a GPU, else the CUDA build.
ARG GPUMATRIX_IMAGE
FROM ${GPUMATRIX_IMAGE}
ADD toolchain.tar /opt/gpumatrix/
