#!/usr/bin/env bash
# sbatch cluster/slurm.sh jobs/segmentation/voc.yaml data.root=/shared/VOC2012 run.storage=/shared/runs
# Starts Ray on the allocation, and trains with one worker a GPU (run.workers=auto). A requeued job continues its run.
# Every node needs the Python environment that is active when you submit.
#SBATCH --job-name=raytrain
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --requeue
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
address="${nodes[0]}:$port"
gpus=${SLURM_GPUS_ON_NODE:-0}
start=(ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus")

srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" "${start[@]}" --head --port="$port" &
for node in "${nodes[@]:1}"; do
  srun --nodes=1 --ntasks=1 --nodelist="$node" "${start[@]}" --address="$address" &
done

# A run takes the nodes that are there as it starts, so all nodes must have joined.
has_nodes='import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))'
for _ in {1..60}; do
  python -c "$has_nodes" "$address" "${#nodes[@]}" 2>/dev/null && break
  sleep 5
done

# With exec, Slurm's signal reaches the driver, which saves and stops.
exec python -m raytrain_jobs train "$1" run.address="$address" run.workers=auto "${@:2}"
