"""Reading OCI images, from a registry or an archive. Everything here blocks."""
