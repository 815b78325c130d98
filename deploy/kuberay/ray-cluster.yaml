# KubeRay's own probes need wget and Ray's dashboard agent, which the image lacks, so each container has others.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: treesearch
spec:
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      include-dashboard: "false"
    template:
      spec:
        automountServiceAccountToken: false
        containers:
          - name: head
            image: treesearch
            envFrom:
              - secretRef: {name: treesearch-ray}
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {memory: 4Gi}
            startupProbe: {tcpSocket: {port: 6379}, failureThreshold: 30}
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, failureThreshold: 12}
  workerGroupSpecs:
    - groupName: hosts
      replicas: 2
      minReplicas: 1
      maxReplicas: 250
      rayStartParams:
        resources: '"{\"treesearch\": 1}"'
        node-manager-port: "6380"
        object-store-memory: "1073741824"
      template:
        metadata:
          labels: {app: treesearch-host}
        spec:
          automountServiceAccountToken: false
          # Or the API server's Service would put its address in TREESEARCH_PORT.
          enableServiceLinks: false
          # Process 1 is then one that reaps orphans.
          shareProcessNamespace: true
          # A host watches its machine's free memory, not a limit. So it has a machine to itself, and no limit.
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {app: treesearch-host}
          containers:
            - name: host
              image: treesearch
              # KubeRay runs this first, and then `ray start`.
              command: [with-guest, treesearch, setup]
              envFrom:
                - secretRef: {name: treesearch-s3}
              # KubeRay's `wait-gcs-ready` container needs the token too, and is given `env` but not `envFrom`.
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: treesearch-ray, key: RAY_AUTH_TOKEN}
              # For /dev/kvm, /dev/fuse and the namespaces that confine each monitor.
              securityContext: {privileged: true}
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi}
              volumeMounts:
                - {name: data, mountPath: /var/lib/treesearch}
              startupProbe: {tcpSocket: {port: 6380}, failureThreshold: 60}
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, failureThreshold: 12}
          volumes:
            - {name: data, emptyDir: {}}
