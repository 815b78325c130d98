"""The disk server: a process of its own that shows each guest a volume with a private writable layer on top."""
