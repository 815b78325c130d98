"""Firecracker: its `Machine`, and its releases."""
