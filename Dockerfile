# For Ascend, pass CANN's image for your chip, and a pair of torch and torch_npu that suits that CANN:
#   docker build --build-arg BASE=quay.io/ascend/cann:9.0.0-910b-ubuntu22.04-py3.11 \
#       --build-arg TORCH=2.9.0 --build-arg TORCH_NPU=2.9.0.post2 -t apicheck .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS wheel
COPY . /source
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /install /source \
    && cp /source/constraints.txt /source/docker/install.sh /install

FROM ${BASE}
# MindSpore needs OpenMP. CANN's images are Ubuntu or openEuler.
# The versions of system packages follow the base image.
# hadolint ignore=DL3008,DL3032,DL3033
RUN if command -v apt-get; then \
        apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*; \
    else \
        yum install -y libgomp shadow-utils && yum clean all; \
    fi

# PyPI's torch brings gigabytes of CUDA. An empty TORCH_INDEX takes it all the same, as an NVIDIA host needs.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# Versions. An empty TORCH_NPU is none. An empty TORCH is the one that TORCH_NPU needs, or else that of constraints.txt.
ARG TORCH=""
ARG TORCH_NPU=""
ARG EXTRAS=mindspore,ray
ARG PACKAGES=""
RUN --mount=from=wheel,source=/install,target=/install PIP_NO_CACHE_DIR=1 bash /install/install.sh /install

# 1000 is the user and group of Ascend's driver, HwHiAiUser, who owns the device nodes.
RUN groupadd --non-unique --gid 1000 apicheck \
    && useradd --non-unique --uid 1000 --gid 1000 --create-home apicheck \
    && install -d -o 1000 -g 1000 -m 700 /data
COPY --chmod=755 docker/entrypoint.sh docker/healthcheck.sh /usr/local/bin/

USER 1000:1000
WORKDIR /home/apicheck
ENV APICHECK_HOST=0.0.0.0 APICHECK_PORT=8000 APICHECK_DATA_DIR=/data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=5s --start-period=180s CMD ["healthcheck.sh"]
ENTRYPOINT ["entrypoint.sh"]
CMD ["apicheck", "serve"]
