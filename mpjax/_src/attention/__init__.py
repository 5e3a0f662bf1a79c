"""`attention=fused`: running `softmax(q @ k * scale + bias, mask) @ v` as one kernel.

- `matching` finds attention in a graph, however it is spelled, or declines with a reason.
- `masking` sorts its masks into what the kernels have modes for: a window, segment ids and a rest.
- `rewrite` is the pass. `masks_in_calls`, before it, moves a mask into the loop that reads it.
- `primitives` has the derivative and batching rules, and `signature` what they take.
- `kernels` chooses and partitions a kernel: `cudnn` for NVIDIA GPUs, or `splash` for TPUs.
- `unfused` is the same function in plain JAX, for other devices and higher derivatives.
"""
