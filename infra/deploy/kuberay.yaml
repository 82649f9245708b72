# The demo on KubeRay, with its journal on Kafka and its files on S3. Put in your image, bucket and brokers, and make
# a secret named rollbook that holds the AWS variables and ROLLBOOK_TOKEN. A job that is started again resumes the run.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollbook-demo
spec:
  entrypoint: >-
    rollbook train /source/rollbook/demo/demo.toml --run s3://my-bucket/runs/demo
    --set ray.address=auto --set kafka.brokers=kafka-bootstrap:9092
    --set engine.count=2 --set rollout.workers=2 --set ray.engine_gpus=1 --set ray.trainer_gpus=1
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              image: rollbook:latest
              env: [{name: RAY_USAGE_STATS_ENABLED, value: "0"}, {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:1"}]
              envFrom: [{secretRef: {name: rollbook}}]
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 40
            containers:
              - name: worker
                image: rollbook:latest
                envFrom: [{secretRef: {name: rollbook}}]
                resources:
                  limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: "1"}
