# Never built from NVIDIA's images, nor run on a GPU. docs/verification.md says what has been tried.
#
#     docker build -t trireme .
#     docker run --gpus all --ipc host --stop-timeout 330 -p 8000:8000 -e TRIREME_API_KEY trireme MODEL -tp 2
#
# For CPUs alone, add: --build-arg BUILD_IMAGE=debian:12 --build-arg RUN_IMAGE=debian:12-slim

ARG BUILD_IMAGE=nvidia/cuda:13.0.0-devel-ubuntu24.04
ARG RUN_IMAGE=nvidia/cuda:13.0.0-runtime-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
# CUDA 13's images leave NCCL out, and without it the package would be for CPUs only.
RUN if [ -d /usr/local/cuda ]; then apt-get update && apt-get install --yes --no-upgrade libnccl-dev; fi
COPY . /source
RUN /source/scripts/package

FROM ${RUN_IMAGE}
COPY --from=build /source/build-release/trireme_*.deb /tmp/
RUN apt-get update \
    && if [ -d /usr/local/cuda ]; then apt-get install --yes --no-upgrade libnccl2; fi \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends tini /tmp/trireme_*.deb \
    && rm -r /var/lib/apt/lists/* /tmp/trireme_*.deb \
    && useradd --create-home trireme
USER trireme
EXPOSE 8000
# Shards that outlive their mpirun pass to the first process, which must collect them.
ENTRYPOINT ["tini", "--", "trireme", "serve", "--host", "0.0.0.0"]
