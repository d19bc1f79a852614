# kubectl apply -f cluster/raycluster.yaml
# kubectl port-forward service/raytrain-head-svc 8265
# raytrain-jobs submit jobs/segmentation/voc.yaml data.root=s3://my-bucket/data/VOC2012 run.storage=s3://my-bucket/runs run.workers=[1,2] run.label_selector.pool=gpu-spot --address http://127.0.0.1:8265
# A standing cluster that grows from no GPU spot workers to eight. The head must not be on a spot machine.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: raytrain
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        serviceAccountName: raytrain-jobs  # with access to the bucket
        restartPolicy: Never
        containers:
          - name: head
            image: raytrain-jobs:0.7.0
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu-spot
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      labels: {pool: gpu-spot}  # for run.label_selector
      resources: {"accelerator_type:A10G": "1"}  # for run.accelerator_type, before any such node is up
      template:
        spec:
          serviceAccountName: raytrain-jobs
          restartPolicy: Never
          terminationGracePeriodSeconds: 120  # AWS's notice; GKE gives spot pods far less
          nodeSelector:
            karpenter.sh/capacity-type: spot  # on GKE, cloud.google.com/gke-spot: "true"
            node.kubernetes.io/instance-type: g5.2xlarge
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: raytrain-jobs:0.7.0
              env:
                - {name: RAYTRAIN_JOBS_CACHE, value: /cache}
                # On SIGTERM the node drains for this long, and runs on it save. Keep it below the grace period.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "105"}
              volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: shm, mountPath: /dev/shm}
              resources:
                limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
          volumes:
            - {name: cache, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory}}
