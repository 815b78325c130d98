"""Guests' networks. Only a server with networking on imports `gateway`, whose libraries are slow to load."""
