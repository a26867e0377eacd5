"""Numerical building blocks: arrays in, arrays out."""
