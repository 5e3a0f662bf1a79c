"""Rewrites jaxprs so that matmuls run in half precision. Knows nothing of Flax."""
