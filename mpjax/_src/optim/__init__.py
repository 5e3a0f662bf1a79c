"""Wrappers for optax optimizers: loss scaling, master weights, 8-bit moments, accumulation.

Each wrapper is a pair of pure functions over a named tuple that holds the wrapped optimizer's state
as `inner_state`. Each calls that optimizer in fp32. Users' checkpoints hold these states, so their
fields and their bit layouts must not change.

- `optimizer`: `optimizer`, which nests the wrappers.
- `loss_scaling`: `with_loss_scaling`, which adapts the scale and skips bad steps.
- `accumulation`: sums the gradients of several batches.
- `master`, `weights`: the wrappers for half parameters, and the format of their remainders.
- `compact`, `moments`, `codes`: `with_compact_state`, what it may store in 8 bits, and the format.
- `nesting`: `in_float32`, through which each wrapper calls its optimizer.
- `good_steps`: decides whether gradients may be applied. `mpjax.grad` uses the same test.
- `states`: the state of the loss scaler, and tools for searching and checking any optimizer state.
- `noise`, `elementwise`: bits for stochastic rounding, and bit arithmetic that compiles quickly.
"""
