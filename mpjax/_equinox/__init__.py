"""Policies on Equinox modules."""
