"""Policies on transformed Haiku functions."""
