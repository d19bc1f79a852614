# ray get-auth-token --generate
# ray up cluster/aws.yaml
# ray dashboard cluster/aws.yaml
# raytrain-jobs submit jobs/segmentation/voc.yaml data.root=s3://my-bucket/data/VOC2012 run.storage=s3://my-bucket/runs run.workers=[1,2] run.label_selector.pool=gpu-spot --address http://127.0.0.1:8265
# An on-demand head and GPU spot workers. Push cluster/Dockerfile's image where the machines can pull it, and give
# the instance profile access to the bucket, and for the head EC2 launch rights, iam:PassRole and ssm:GetParameters.
# The dashboard is reached through SSH only.
cluster_name: raytrain
max_workers: 8
idle_timeout_minutes: 5
provider: {type: aws, region: us-east-1, cache_stopped_nodes: false}
auth: {ssh_user: ubuntu}
docker:
  image: raytrain-jobs:0.7.0
  container_name: raytrain
  run_options: ["--ulimit nofile=65536:65536", "--env RAY_AUTH_MODE=token", "--env RAY_AUTH_TOKEN_PATH=/tmp/ray-token"]
file_mounts: {/tmp/ray-token: ~/.ray/auth_token}
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # Ray's default image is Ubuntu 18.04, whose driver is too old for this torch.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
      IamInstanceProfile: {Name: raytrain-jobs}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
  gpu-spot:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:A10G": 1}
    labels: {pool: gpu-spot}
    node_config:
      InstanceType: g5.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: raytrain-jobs}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
setup_commands:
  - pip install --user 'ray[default]==2.61.0' boto3
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  # AWS gives two minutes' notice. Nothing in Ray listens for it, so this script does.
  - >-
    RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=105 nohup setsid python /app/cluster/spot_notice.py http://169.254.169.254/latest
    ray start --block --address="$RAY_HEAD_IP:6379" --labels=pool=gpu-spot > /tmp/ray-node.log 2>&1 &
