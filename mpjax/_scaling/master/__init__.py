"""Exact fp32 weights behind half parameters."""
