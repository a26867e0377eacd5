"""Paths, files and buckets, and agreement between the processes that share them."""
