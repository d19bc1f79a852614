# kubectl apply -f cluster/rayjob.yaml
# One run on a cluster that lives as long as it does. Set the image, the bucket and the service account.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: voc
spec:
  entrypoint: >-
    python -m raytrain_jobs train /app/jobs/segmentation/voc.yaml
    data.root=s3://my-bucket/data/VOC2012 run.storage=s3://my-bucket/runs run.workers=2 run.label_selector.pool=gpu
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "60", RAYTRAIN_JOBS_STATUS_LINES: "1"}  # for `stop`, and for `status` and `fetch`
  backoffLimit: 3  # each new attempt continues the run
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: raytrain-jobs  # with access to the bucket
          containers:
            - name: head
              image: raytrain-jobs:0.7.0
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        labels: {pool: gpu}
        template:
          spec:
            serviceAccountName: raytrain-jobs
            terminationGracePeriodSeconds: 120
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: raytrain-jobs:0.7.0
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "105"}  # to save in, when the pod is evicted
                resources:
                  limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
