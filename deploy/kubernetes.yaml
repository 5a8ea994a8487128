# Two replicas behind vllm-router, in one pod with two GPUs. Checked against Kubernetes' schemas, but never run on a
# cluster. docs/fleet.md has the commands.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: everyflop-cache
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: everyflop
spec:
  replicas: 1
  # The new pod needs the old one's GPUs and volume.
  strategy:
    type: Recreate
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: everyflop}
  template:
    metadata:
      labels: {app: everyflop}
    spec:
      # The pause before SIGTERM, then --shutdown-timeout, then the replicas' exit.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
      containers:
        - name: everyflop
          image: everyflop:0.1.0 # Your own build of the Dockerfile.
          args: [Qwen/Qwen3-8B, --data-parallel-size, "2", --shutdown-timeout, "30"]
          env:
            - name: EVERYFLOP_API_KEY
              valueFrom:
                secretKeyRef: {name: everyflop, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 48Gi}
            limits: {nvidia.com/gpu: 2, memory: 48Gi}
          # The port opens once every replica has loaded. Half an hour allows for a download.
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
            failureThreshold: 360
          # The router wants the key on every route, and an httpGet probe cannot read a secret.
          readinessProbe:
            exec:
              command:
                - sh
                - -c
                - 'curl -fsS --noproxy "*" --oauth2-bearer "$EVERYFLOP_API_KEY" http://127.0.0.1:8000/readiness'
            periodSeconds: 5
            timeoutSeconds: 5
          # It passes while replicas restart: everyflop restarts them itself, and exits when none is left.
          livenessProbe:
            exec:
              command:
                - sh
                - -c
                - 'curl -fsS --noproxy "*" --oauth2-bearer "$EVERYFLOP_API_KEY" http://127.0.0.1:8000/liveness'
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # The Service needs a moment to stop sending new connections.
            preStop:
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
            # NCCL needs more shared memory than a container's 64 MiB.
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: everyflop-cache}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: everyflop
spec:
  selector: {app: everyflop}
  ports:
    - {name: http, port: 8000, targetPort: http}
