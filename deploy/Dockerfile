# One image for a single server and for every role in a cluster. From the checkout's root:
#   docker build -f deploy/Dockerfile -t treesearch:0.1.0 .

FROM python:3.11-slim-bookworm AS packages
RUN pip install --no-cache-dir uv==0.13.15
WORKDIR /source
COPY . .
RUN UV_PROJECT_ENVIRONMENT=/opt/treesearch uv sync --frozen --no-dev --no-editable --extra ray --compile-bytecode

FROM python:3.11-slim-bookworm
COPY scripts/system-packages /tmp/
RUN /tmp/system-packages run && rm -rf /tmp/system-packages /var/lib/apt/lists/*
COPY --from=packages /opt/treesearch /opt/treesearch
# Links, since KubeRay may start Ray in a login shell, which resets PATH.
RUN ln -s /opt/treesearch/bin/treesearch /opt/treesearch/bin/ray /usr/local/bin/

# When memory runs short Ray would kill a host's Worker, and all its VMs. The Worker refuses new work instead.
ENV TREESEARCH_HOST=0.0.0.0 \
    TREESEARCH_DATA_DIR=/var/lib/treesearch \
    TREESEARCH_CACHE_DIR=/var/cache/treesearch \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_memory_monitor_refresh_ms=0

# A build has no /dev/kvm, so `setup` would not fetch Firecracker. The guest is kept as an archive, since a layer would
# fill in the holes of its 8 GiB disk, and would round the file times by which its kernel is found.
RUN treesearch setup \
    && /opt/treesearch/bin/python -c \
        "from vmm.bootimage import cache_dir; from vmm.monitors.firecracker.release import fetch_all; \
        fetch_all(cache_dir(), print)" \
    && tar --create --sparse --format=posix --remove-files \
        --file "$TREESEARCH_CACHE_DIR/guest.tar" --directory "$TREESEARCH_CACHE_DIR" guest
COPY deploy/with-guest /usr/local/bin/

CMD ["with-guest", "treesearch", "serve"]
