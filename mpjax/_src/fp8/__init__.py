"""`compute=float8`: running the matmuls of wide layers in fp8, with scales from their own values.

- `rewrite` decides which matmuls qualify, and is the pass.
- `quantization` has the formats and scales, and the matmul with its gradients.
"""
