"""Keeping fp16 gradients from underflowing.

Under plain `jax.grad`, each fp16 matmul scales its own cotangent by a power of two, with the tools
in `scaling`. One scale for the whole backward pass is faster, and `loss_scale` decides when
`mpjax.grad` or `gradients=scaled` may use one. The optimizer wrapper that owns the scale of
`mpjax.grad` is in `optim/`.
"""
