# kubectl apply -f cluster/raycluster.yaml
# kubectl port-forward service/raytrain-head-svc 8265
# raytrain-jobs submit jobs/segmentation/voc.yaml data.root=s3://my-bucket/data/VOC2012 run.storage=s3://my-bucket/runs run.workers=[1,2] --address http://127.0.0.1:8265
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
            image: raytrain-jobs:0.2.0
            resources:
              limits: {cpu: "2", memory: 8Gi}
  workerGroupSpecs:
    - groupName: gpu-spot
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      template:
        spec:
          serviceAccountName: raytrain-jobs
          restartPolicy: Never
          terminationGracePeriodSeconds: 120
          nodeSelector:
            karpenter.sh/capacity-type: spot  # on GKE, cloud.google.com/gke-spot: "true"
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: worker
              image: raytrain-jobs:0.2.0
              env:
                - {name: RAYTRAIN_JOBS_CACHE, value: /cache}
              volumeMounts:
                - {name: cache, mountPath: /cache}
              resources:
                limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
          volumes:
            - {name: cache, emptyDir: {}}
