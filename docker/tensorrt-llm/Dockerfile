# A thin layer over NVIDIA's devel image: gdb for stacks, rsync for upstream's preparation, and the test tools.
# It adds only what the base lacks. The context is constraints/, plus the .gpumatrix/network that gpumatrix puts there.
ARG BASE

# Everything is downloaded here, so that the host's proxy, CA and index settings stay out of the image.
FROM ${BASE} AS downloads
USER root
COPY .gpumatrix/network /network
COPY tensorrt-llm.txt /constraints.txt
RUN . /network/env.sh \
 && PIP_CONSTRAINT=/constraints.txt python3 -m pip download --dest /downloads pytest pytest-xdist cloudpickle filelock
RUN . /network/env.sh \
 && missing=$(for tool in gdb rsync; do command -v "$tool" >/dev/null || echo "$tool"; done) \
 && if [ -n "$missing" ] && command -v apt-get >/dev/null; then \
      mkdir -p /downloads/partial \
      && apt-get update \
      && apt-get install --yes --download-only --no-install-recommends -o Dir::Cache::archives=/downloads $missing; \
    fi

FROM ${BASE}
USER root
COPY --from=downloads /downloads /downloads
RUN if ls /downloads/*.deb >/dev/null 2>&1; then DEBIAN_FRONTEND=noninteractive dpkg --install /downloads/*.deb; fi \
 && python3 -m pip install --no-index --no-cache-dir --find-links /downloads pytest pytest-xdist cloudpickle filelock \
 && rm -r /downloads \
 && gdb --version
