"""Reading blobs that this host does not have."""
