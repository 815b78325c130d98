"""The disk server: a process of its own that shows each guest a volume with a private writable layer on top."""

from storage.disk.client import Disk, DiskServer, DiskTransport

__all__ = ["Disk", "DiskServer", "DiskTransport"]
