# This file has never been built. Its commands have been run on Debian 12, without a container.
#
#     docker build -t trireme .
#     docker run --gpus all --ipc host -p 8000:8000 -e TRIREME_API_KEY trireme MODEL -tp 2
#
# For CPUs alone, add: --build-arg BUILD_IMAGE=debian:12 --build-arg RUN_IMAGE=debian:12-slim

ARG BUILD_IMAGE=nvidia/cuda:13.0.0-devel-ubuntu24.04
ARG RUN_IMAGE=nvidia/cuda:13.0.0-runtime-ubuntu24.04

FROM ${BUILD_IMAGE} AS build
COPY . /source
RUN /source/scripts/package

FROM ${RUN_IMAGE}
COPY --from=build /source/build-release/trireme_*.deb /tmp/
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends /tmp/trireme_*.deb \
    && rm -r /var/lib/apt/lists/* /tmp/trireme_*.deb \
    && useradd --create-home trireme
USER trireme
EXPOSE 8000
ENTRYPOINT ["trireme", "serve", "--host", "0.0.0.0"]
