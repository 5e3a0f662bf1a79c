"""Reading jaxprs: what each equation is, which policy governs it, and what each value holds.

Nothing here changes what a program computes. From the bottom up:

- `kinds`, `equations`, `axes`: what a primitive does, and helpers for single equations.
- `define`: helpers for defining primitives, and the small primitives that several passes emit.
- `evaluation`: tracing a call to a jaxpr, and running a jaxpr with a hook.
- `regions`: how a policy is marked on equations, and read back.
- `calls`, `normal_form`, `view`: nested jaxprs, inlining, and producers, readers and patterns.
- `graph`, `analysis`: the `Graph` that a pass gets, and how its facts are inferred.
- `rounding`, `linearity`, `constants`: what may run or be stored in half, whether a backward rule
  is linear, and what is known of an array while tracing.
- `tables`: finding the fixed tables that a half param dtype has rounded.
"""
