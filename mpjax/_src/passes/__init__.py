"""The small rewrites, one to a file, each with the primitives that only it emits.

`pipeline.PASSES` gives their order. `matmuls` converts a model's matmuls to half precision, and
`bodies` runs every pass on nested jaxprs. `precision` and `sums` protect accuracy. The others save
memory or time.
"""
