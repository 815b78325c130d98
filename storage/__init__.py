"""Content-addressed block storage. Memory and disk are both volumes: a map of extents over overlaybd layers."""
