# One run on a cluster of its own, which is deleted when the run ends. Needs KubeRay 1.7, volume.yaml and, for the
# sample, sums.yaml.

# The token does not cover Ray's metrics, torch.distributed or NCCL, so only the job's own pods may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rlray-job
spec:
  podSelector:
    matchLabels: {app: rlray-job}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: rlray-job}
    # The operator follows the job through the dashboard's API, with the token. Helm and kustomize give its pod
    # different names, and the same component.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rlray-job
spec:
  entrypoint: >-
    rlray train quickstart output=/runs/job env.server=null env.url=http://sums:8000
    learner.gpus=1 generators.gpus=1 generators.count=1 cluster.wait=600
  # A retry gets a new cluster and resumes from the newest checkpoint.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  # KubeRay fills in the command. This template is here for its label, which the policy above admits.
  submitterPodTemplate:
    metadata:
      labels: {app: rlray-job}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: submitter
          image: YOUR_IMAGE
          resources:
            limits: {cpu: 500m, memory: 1Gi}
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay draws a token, keeps it in a Secret and hands it to every pod.
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      # The head runs the driver and the buffer. Offering no CPUs keeps the learner and the generators off it.
      rayStartParams: {num-cpus: "0", num-gpus: "0", disable-usage-stats: "true"}
      template:
        metadata:
          labels: {app: rlray-job}
        spec:
          automountServiceAccountToken: false
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: ray
              image: YOUR_IMAGE
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: rlray-runs}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          metadata:
            labels: {app: rlray-job}
          spec:
            automountServiceAccountToken: false
            securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
            containers:
              - name: ray
                image: YOUR_IMAGE
                # A generator's GPUs must be in one pod. Ray gives 30% of the memory to the object store, which should
                # hold three bf16 copies of the model. KubeRay mounts a /dev/shm for it.
                resources:
                  limits: {cpu: "16", memory: 160Gi, nvidia.com/gpu: "2"}
                volumeMounts:
                  - {name: runs, mountPath: /runs}
            volumes:
              - name: runs
                persistentVolumeClaim: {claimName: rlray-runs}
