"""`attention=fused`: running `softmax(q @ k * scale + bias, mask) @ v` as one kernel.

- `matching` finds attention in a graph, however it is written, or declines with a reason.
- `masking` splits its masks into a window, segment ids and a remaining dense mask.
  `kernel_mask` computes those, and tests at run time for the modes that tracing could not prove.
- `rewrite` is the pass. `masks_in_calls` runs first, and moves a mask into the call that reads it.
  `mask_tests` runs later, and moves the run-time tests out of checkpoints.
- `primitives` has the derivative and batching rules, and `signature` describes their operands.
- `kernels` chooses and partitions a kernel: `cudnn` for NVIDIA GPUs, or `splash` for TPUs.
- `unfused` is the same function in plain JAX, for other devices and higher derivatives.

An attention that a kernel would change is declined, and runs exactly as it does without the option.
Each `Declined` in `matching`, `masking` and `rewrite` gives one reason, and so does each kernel's
`obstacle`. The editor refuses a custom rule or an effect between the scores and the weights, and a
matmul that another fused attention has already taken. In a traced gradient the backward pass reads
the weights too, so its attention is declined.
"""
