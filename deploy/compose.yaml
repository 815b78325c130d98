# A small cluster on one machine. Only the API server is published.
name: treesearch

x-credentials: &credentials
  AWS_ACCESS_KEY_ID: treesearch
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it to any secret, for the S3 store}
  AWS_DEFAULT_REGION: us-east-1

x-ray: &ray
  <<: *credentials
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to any secret, for Ray}

x-node: &node
  image: treesearch:0.1.0
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 1g
  environment: *ray

x-host: &host
  <<: *node
  # For /dev/kvm, /dev/fuse and the namespaces that confine each monitor.
  privileged: true
  command:
    - with-guest
    - sh
    - -c
    - >-
      treesearch setup &&
      exec ray start --block --address head:6379 --resources '{"treesearch": 1}' --object-store-memory 536870912
  depends_on:
    head: {condition: service_healthy}
    bucket: {condition: service_completed_successfully}

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command: server -s3 -ip=127.0.0.1 -s3.ip.bind=0.0.0.0 -master.telemetry=false
    environment: *credentials
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      start_period: 2m

  bucket:
    <<: *node
    restart: on-failure:5
    command:
      - /opt/treesearch/bin/python
      - -c
      - |
        import boto3
        s3 = boto3.client("s3", endpoint_url="http://s3:8333")
        if "treesearch" not in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
            s3.create_bucket(Bucket="treesearch")
    depends_on:
      s3: {condition: service_healthy}

  head:
    <<: *node
    command: ray start --block --head --port 6379 --num-cpus 0 --include-dashboard false --object-store-memory 134217728
    healthcheck:
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/6379"]
      interval: 2s
      start_period: 2m

  host-1:
    <<: *host
    hostname: host-1
    volumes: [host-1:/var/lib/treesearch]

  host-2:
    <<: *host
    hostname: host-2
    volumes: [host-2:/var/lib/treesearch]

  # A Ray node of its own, so that it can restart while the head and the hosts live on.
  front-door:
    <<: *node
    command:
      - sh
      - -c
      - ray start --address head:6379 --num-cpus 0 --object-store-memory 536870912 && exec treesearch serve
    environment:
      <<: *ray
      TREESEARCH_API_KEY: ${TREESEARCH_API_KEY:?set it to the key that clients will send}
      TREESEARCH_RAY: head:6379
      TREESEARCH_REPOSITORY: s3://treesearch/trees
      TREESEARCH_S3_ENDPOINT: http://s3:8333
      TREESEARCH_S3_PATH_STYLE: "true"
    ports: ["127.0.0.1:8642:8642"]
    volumes: [front-door:/var/lib/treesearch]
    # It stops before the hosts, which it needs to pause their sandboxes.
    depends_on: [host-1, host-2]
    stop_grace_period: 2m
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8642/health')"]
      interval: 10s
      start_period: 10m

volumes:
  s3:
  host-1:
  host-2:
  front-door:
