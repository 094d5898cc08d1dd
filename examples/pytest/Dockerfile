# gpumatrix sets this argument to its built-in image, which has Open MPI, pytest and mpi4py.
ARG GPUMATRIX_IMAGE

# A throw-away stage downloads, with the host's proxy, certificates and package index, so that none of those
# settings stays in the image. gpumatrix adds .gpumatrix/network to the build context.
FROM ${GPUMATRIX_IMAGE} AS downloads
COPY .gpumatrix/network /network
COPY requirements.txt /requirements.txt
RUN . /network/env.sh && python3 -m pip download --no-deps --requirement /requirements.txt --dest /wheels

FROM ${GPUMATRIX_IMAGE}
COPY --from=downloads /wheels /wheels
RUN python3 -m pip install --no-index --no-cache-dir /wheels/*.whl
