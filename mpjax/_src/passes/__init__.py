"""The small rewrites, one to a file, each with the primitives that only it emits.

`pipeline.PASSES` gives their order. `matmuls` is the one that converts a model, and `bodies` takes
every pass into nested jaxprs. `precision` and `sums` protect accuracy. The others save memory or
time.
"""
