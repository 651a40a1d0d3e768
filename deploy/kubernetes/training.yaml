# A lighthouse and a training job of three replicas, without Helm. Copy it, and change the images and the script.
#
#     kubectl create secret generic lighthouse --from-literal=token="$(openssl rand -hex 24)"
#     kubectl apply --filename training.yaml
#
# This lighthouse is one instance with no Redis. While it restarts, jobs train on but cannot change members.
# For several instances, install the Helm chart and keep only the Job.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lighthouse
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two instances without Redis would each form quorums of their own.
  selector:
    matchLabels: {app: lighthouse}
  template:
    metadata:
      labels: {app: lighthouse}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: lighthouse
          image: registry.example.com/lighthouse:latest  # docker build .
          env:
            - name: LIGHTHOUSE_TOKEN
              valueFrom: {secretKeyRef: {name: lighthouse, key: token}}
          ports: [{containerPort: 29510}]
          readinessProbe:
            httpGet: {path: /readyz, port: 29510}
            periodSeconds: 1
            failureThreshold: 30
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata:
  name: lighthouse
spec:
  selector: {app: lighthouse}
  ports: [{port: 29510}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: my-run
spec:
  completionMode: Indexed  # lighthouse-run takes the replica's id from the pod's index.
  completions: 3
  parallelism: 3
  backoffLimit: 3  # lighthouse-run has already restarted the script several times when a pod fails.
  podReplacementPolicy: Failed  # A replacement takes over the id, so it waits until the old pod has gone.
  podFailurePolicy:
    rules:
      - action: Ignore  # A pod that was evicted or preempted is replaced, any number of times.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {operator: In, values: [75]}
      - action: FailJob  # The command cannot work.
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # It must cover the longest step and one save.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: trainer
          image: registry.example.com/lighthouse-trainer:latest  # docker build --target trainer .
          # For a replica of four GPUs, begin the arguments with --ranks=4, and add the limit nvidia.com/gpu: 4.
          # To survive the loss of all pods, mount a ReadWriteMany volume and make it the script's checkpoint_dir.
          command: [lighthouse-run]
          args: [/opt/examples/train.py, --steps=1000, --min-replicas=2]
          env:
            - {name: LIGHTHOUSE_URL, value: "lighthouse:29510"}
            - {name: LIGHTHOUSE_JOB, value: my-run}
            - {name: LIGHTHOUSE_EXIT_WHEN_HUNG_S, value: "1800"}
            - name: LIGHTHOUSE_TOKEN
              valueFrom: {secretKeyRef: {name: lighthouse, key: token}}
            - {name: OMP_NUM_THREADS, value: "1"}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: shared-memory, mountPath: /dev/shm}]
      volumes:
        - name: shared-memory  # For loader workers and NCCL, which need more than a container's 64 MB.
          emptyDir: {medium: Memory}
