"""Guests' networks. Only a server with networking on imports `gateway`, whose libraries are slow to load."""

from vmm.network.policy import NetworkOff, Policy

__all__ = ["NetworkOff", "Policy"]
