"""Comparing each primitive of ours with plain JAX, under pairs of transformations."""
