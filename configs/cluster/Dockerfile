# From the repository's root: docker build -f configs/cluster/Dockerfile -t captionry .
# PyTorch's wheels bring CUDA's libraries, so a GPU node needs only NVIDIA's driver and container toolkit.
FROM python:3.14-slim-trixie

# Java is for METEOR, wget for KubeRay's probes, and rsync for Ray's cluster launcher.
RUN apt-get update \
    && apt-get install -y --no-install-recommends default-jre-headless rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt pyproject.toml README.md LICENSE NOTICE /source/
COPY platform /source/platform
COPY jobs /source/jobs
COPY serve /source/serve
COPY configs/captionry_configs /source/configs/captionry_configs
# boto3 is for the launcher's autoscaler on AWS.
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source boto3

RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The encoder is part of the image, so that nodes start without the hub.
ARG ENCODER=google/siglip-base-patch16-224
RUN python -c "import sys; from captionry.encoders.spec import resolve_encoder; \
from captionry.config.sections import EncoderSettings; resolve_encoder(EncoderSettings(name=sys.argv[1]))" "$ENCODER"
