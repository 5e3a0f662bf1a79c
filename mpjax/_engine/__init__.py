"""Rewrites jaxprs so that matmuls run in half precision. Knows no model library."""
