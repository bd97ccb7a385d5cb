# A search on a cluster that KubeRay makes for it, and removes afterwards. See docs/cluster.md.
# Change the image and the s3:// addresses.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: captionry-tune
spec:
  entrypoint: captionry tune s3://BUCKET/data --store s3://BUCKET/store --out s3://BUCKET/searches/lambda
  backoffLimit: 2  # the same command resumes, so a lost head costs one checkpoint interval
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/captionry:0.1.0
              envFrom: [{secretRef: {name: captionry-storage}}]
              resources:
                requests: {cpu: "4", memory: 24Gi}
                limits: {cpu: "4", memory: 24Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: REGISTRY/captionry:0.1.0
                envFrom: [{secretRef: {name: captionry-storage}}]
                resources:
                  requests: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "7", memory: 24Gi, nvidia.com/gpu: "1"}
