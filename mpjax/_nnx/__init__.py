"""Policies on Flax NNX modules."""
