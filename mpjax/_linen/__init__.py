"""Policies on Flax Linen modules."""
