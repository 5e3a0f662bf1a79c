"""Measuring what ran in half precision, and what does not fit it."""
