"""Adapters for the suites that are written in JAX."""
