"""Serves disks to Firecracker as the host's block devices. docs/storage.md gives the reasons behind the recipe."""
