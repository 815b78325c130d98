# A Ray node outside the RayCluster. A StatefulSet keeps its lineage, and never runs two of it at once.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: treesearch
spec:
  serviceName: treesearch
  replicas: 1
  selector:
    matchLabels: {app: treesearch-front-door}
  template:
    metadata:
      labels: {app: treesearch-front-door}
    spec:
      automountServiceAccountToken: false
      # Or the Service below would put its own address in TREESEARCH_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      containers:
        - name: front-door
          image: treesearch
          command:
            - sh
            - -c
            - ray start --address "$TREESEARCH_RAY" --num-cpus 0 --object-store-memory 1073741824 && exec treesearch serve
          env:
            - {name: TREESEARCH_RAY, value: "treesearch-head-svc:6379"}
            - {name: TREESEARCH_REPOSITORY, value: "s3://BUCKET/trees"}
            - {name: TREESEARCH_LAYER_CACHE_MIB, value: "30000"}
            - name: TREESEARCH_API_KEY
              valueFrom:
                secretKeyRef: {name: treesearch-key, key: key}
          envFrom:
            - secretRef: {name: treesearch-s3}
            - secretRef: {name: treesearch-ray}
          ports:
            - {name: http, containerPort: 8642}
          resources:
            requests: {cpu: "2", memory: 4Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/treesearch}
            - {name: shared-memory, mountPath: /dev/shm}
          # It answers only once a host is ready, which a restart would not hasten. Nor would one cure `degraded`.
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: treesearch
spec:
  selector: {app: treesearch-front-door}
  ports:
    - {name: http, port: 8642, targetPort: http}
