# A model on S3, on one to four GPU replicas, behind an ingress. See docs/serving.md.
# Change the image, the s3:// address and the host. The server does not start without its key:
#   kubectl create secret generic captionry-api --from-literal=key="$(openssl rand -hex 24)"
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: captionry
spec:
  serveConfigV2: |
    applications:
      - name: captionry
        import_path: captionry_serve.app:from_config
        args:
          models: {lambda: s3://BUCKET/searches/lambda}
          cpus: 4
          gpus: 1
          max_replicas: 4
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: REGISTRY/captionry:0.1.0
              envFrom: [{secretRef: {name: captionry-storage}}]
              env: &env
                - {name: CAPTIONRY_API_KEY, valueFrom: {secretKeyRef: {name: captionry-api, key: key}}}
                - {name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH, value: captionry_serve.limits.for_proxy}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 5  # one more, for an update
        rayStartParams: {}
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: REGISTRY/captionry:0.1.0
                envFrom: [{secretRef: {name: captionry-storage}}]
                env: *env
                resources:
                  requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
---
# The annotations are those of ingress-nginx. With another controller, set its own cap on bodies.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: captionry
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 100m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "300"
spec:
  ingressClassName: nginx
  tls: [{hosts: [captions.example.com], secretName: captionry-tls}]
  rules:
    - host: captions.example.com
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: captionry-serve-svc, port: {number: 8000}}}}
