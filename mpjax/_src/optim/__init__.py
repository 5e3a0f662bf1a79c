"""Wrappers for optax optimizers: loss scaling, master weights and 8-bit moments.

Each wrapper is a pair of pure functions over a named tuple that holds the wrapped optimizer's state
as `inner_state`. Each calls that optimizer in fp32. Users' checkpoints hold these states, so their
fields and their bit layouts must not change.

- `states`: the state of the loss scaler, and tools for searching and checking any optimizer state.
- `good_steps`: decides whether gradients may be applied. `mpjax.grad` uses the same test.
- `master`: `with_master_weights`, and `in_float32`, through which each wrapper calls its optimizer.
- `loss_scaling`: `with_loss_scaling`, which adapts the scale and skips bad steps.
- `codes`: the 8-bit format of moments.
- `compact`: `with_compact_state`, which finds the moments and stores them in that format.
"""
