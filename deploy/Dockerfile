# From the repository's root. For CPUs:
#   docker build -f deploy/Dockerfile -t halfstep:cpu .
# For GPUs:
#   docker build -f deploy/Dockerfile -t halfstep:0.4.0 --build-arg WITH_CUDA=ON \
#     --build-arg BUILD_BASE=nvidia/cuda:13.0.0-devel-ubuntu24.04 \
#     --build-arg BASE=nvidia/cuda:13.0.0-runtime-ubuntu24.04 .
# For the workers of the transformers engine, add `--target transformers` to either, and end the tag
# with -transformers.

ARG BASE=debian:12-slim
ARG BUILD_BASE=${BASE}

FROM ${BUILD_BASE} AS build
WORKDIR /source
COPY scripts/lib.sh scripts/
RUN bash -c 'source scripts/lib.sh && install_packages "${BUILD_PACKAGES[@]}" "${PACKAGING_PACKAGES[@]}"'
COPY . .
ARG WITH_CUDA=OFF
RUN scripts/package --deb -DHALFSTEP_WITH_CUDA=${WITH_CUDA} -DHALFSTEP_REQUIRE_NCCL=${WITH_CUDA}

FROM ${BASE} AS native
COPY --from=build /source/build/*.deb /tmp/
# NCCL loads the verbs libraries if the pod has an RDMA device. rclone reaches object stores.
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      /tmp/halfstep_*.deb rclone ca-certificates libibverbs1 ibverbs-providers librdmacm1 \
 && rm -rf /tmp/*.deb /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
 && useradd --uid 10001 --user-group --home-dir /data --no-create-home halfstep \
 && install -d -o 10001 -g 10001 /data /var/lib/halfstep
USER 10001:10001
WORKDIR /data
# NVIDIA's bases have one that prints a banner.
ENTRYPOINT []
CMD ["halfstep", "--help"]

FROM native AS transformers
USER root
# https://download.pytorch.org/whl/cpu has a PyTorch without CUDA, which is several GB smaller.
ARG PIP_EXTRA_INDEX_URL
COPY pyproject.toml README.md /tmp/source/
COPY python /tmp/source/python
# Triton, which some models use, compiles its launchers with gcc.
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
      ca-certificates gcc libc6-dev python3-dev python3-venv \
 && python3 -m venv /opt/python \
 && /opt/python/bin/pip install --no-cache-dir --config-settings wheel.cmake=false '/tmp/source[transformers]' \
 && rm -rf /tmp/source /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
ENV HALFSTEP_PYTHON=/opt/python/bin/python
USER 10001:10001

# The default target.
FROM native
