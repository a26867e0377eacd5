"""Adapters for vector environments that run on the host."""
