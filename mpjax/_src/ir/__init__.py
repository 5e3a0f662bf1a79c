"""Reading jaxprs: what each equation is, which policy governs it, and what each value holds.

Nothing here changes what a program computes. From the bottom up:

- `kinds`, `equations`, `dots`, `axes`: what a primitive is, and helpers for single equations.
- `define`, `primitives`: making a primitive, and the small ones that several passes emit.
- `evaluation`: tracing a call to a jaxpr, and running a jaxpr with a hook.
- `regions`: how a policy is marked on equations, and read back.
- `calls`, `normal_form`, `view`: nested jaxprs, inlining, and producers, readers and patterns.
- `graph`, `analysis`, `treatments`: the `Graph` that a pass gets, and how its facts are inferred.
- `rounding`, `linearity`, `constants`: what may be stored in half, whether a backward rule is
  linear, and what is known of an array while tracing.
"""
