# docker build -f cluster/Dockerfile -t raytrain-jobs:0.7.0 .
# PyTorch's wheels bring CUDA with them, so this one image serves heads and GPU workers.
# It has Python 3.11, Ray 2.61.0, and torch 2.14.1 for CUDA 13, which needs NVIDIA's driver 580 and a T4 or newer.
FROM python:3.11-slim

# KubeRay's probes use wget, `ray up` uses rsync and ssh, and train.compile needs a compiler.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY raytrain_jobs raytrain_jobs
RUN pip install --no-cache-dir --constraint constraints.txt 'ray[default]==2.61.0' '.[optuna,mlflow,wandb]' \
    && rm -r raytrain_jobs
COPY jobs jobs
COPY cluster/spot_notice.py cluster/

RUN useradd --create-home --uid 1000 ray
USER 1000
ENV RAY_USAGE_STATS_ENABLED=0
# Ray's launcher passes only --runtime=nvidia, and GKE mounts the driver's libraries here.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV PATH=$PATH:/usr/local/nvidia/bin
