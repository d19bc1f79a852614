# docker build -f cluster/Dockerfile -t raytrain-jobs:0.2.0 .
# PyTorch's wheels bring CUDA with them, so this one image serves heads and GPU workers.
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

RUN useradd --create-home --uid 1000 ray
USER 1000
ENV RAY_USAGE_STATS_ENABLED=0
