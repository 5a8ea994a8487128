# One prefill pod and two decode pods, on any machines, behind vllm-router. Checked against Kubernetes' schemas, but
# never run on a cluster. docs/disaggregation.md has the commands.
#
# Pages cross the pod network over TCP. For RDMA, add your cluster's RDMA resource and the IPC_LOCK capability to both
# kinds of server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: everyflop-split-servers
spec:
  # UCX takes no key and listens on ports of its own choice, so only the fleet's pods may reach a server.
  podSelector:
    matchLabels: {app: everyflop-split}
    matchExpressions:
      - {key: role, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: everyflop-split}
---
apiVersion: v1
kind: Service
metadata:
  name: everyflop-prefill
spec:
  # Each pod gets a name of its own, which the router is given.
  clusterIP: None
  selector: {app: everyflop-split, role: prefill}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: everyflop-prefill
spec:
  serviceName: everyflop-prefill
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: everyflop-split, role: prefill}
  template:
    metadata:
      labels: {app: everyflop-split, role: prefill}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: everyflop
          image: everyflop:0.1.0 # Your own build of the Dockerfile.
          args:
            - Qwen/Qwen3-8B
            - --kv-transfer-config
            - '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
          env:
            - name: EVERYFLOP_API_KEY
              valueFrom:
                secretKeyRef: {name: everyflop, key: api-key}
            - name: EVERYFLOP_KV_TRANSFER_KEY
              valueFrom:
                secretKeyRef: {name: everyflop, key: kv-transfer-key}
            # This also lets UCX leave loopback.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {nvidia.com/gpu: 1, memory: 24Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          # The server restarts its own engine, and keeps its port meanwhile.
          livenessProbe:
            tcpSocket: {port: http}
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
---
apiVersion: v1
kind: Service
metadata:
  name: everyflop-decode
spec:
  # Each pod gets a name of its own, which the router is given.
  clusterIP: None
  selector: {app: everyflop-split, role: decode}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: everyflop-decode
spec:
  serviceName: everyflop-decode
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: everyflop-split, role: decode}
  template:
    metadata:
      labels: {app: everyflop-split, role: decode}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: everyflop
          image: everyflop:0.1.0 # Your own build of the Dockerfile.
          args:
            - Qwen/Qwen3-8B
            - --kv-transfer-config
            - '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          env:
            - name: EVERYFLOP_API_KEY
              valueFrom:
                secretKeyRef: {name: everyflop, key: api-key}
            - name: EVERYFLOP_KV_TRANSFER_KEY
              valueFrom:
                secretKeyRef: {name: everyflop, key: kv-transfer-key}
            # This also lets UCX leave loopback.
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 24Gi}
            limits: {nvidia.com/gpu: 1, memory: 24Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          # The server restarts its own engine, and keeps its port meanwhile.
          livenessProbe:
            tcpSocket: {port: http}
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 100Gi
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: everyflop-split-router
spec:
  # The router checks no keys. Give this label to the pods that may use it, or to a gateway that checks them.
  podSelector:
    matchLabels: {app: everyflop-split, role: router}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {everyflop-client: "true"}
      ports:
        - port: 8000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: everyflop-router
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: {app: everyflop-split, role: router}
  template:
    metadata:
      labels: {app: everyflop-split, role: router}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - name: router
          image: everyflop:0.1.0
          command: [tini, --, vllm-router]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --prometheus-host=127.0.0.1
            - --vllm-pd-disaggregation
            - --policy=round_robin
            - --prefill=http://everyflop-prefill-0.everyflop-prefill:8000
            - --decode=http://everyflop-decode-0.everyflop-decode:8000
            - --decode=http://everyflop-decode-1.everyflop-decode:8000
            - --worker-startup-timeout-secs=1800
            - --worker-startup-check-interval=5
            - --health-check-interval-secs=2
          env:
            # The key that it shows to the servers.
            - name: OPENAI_API_KEY
              valueFrom:
                secretKeyRef: {name: everyflop, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 1Gi}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
---
apiVersion: v1
kind: Service
metadata:
  name: everyflop-router
spec:
  selector: {app: everyflop-split, role: router}
  ports:
    - {name: http, port: 8000, targetPort: http}
