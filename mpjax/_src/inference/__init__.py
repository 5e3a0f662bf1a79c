"""`mpjax.for_inference`: constant folding of a model's weights, with BatchNorm folded too.

The model is traced with its policies marked but not applied, and the jaxpr is partially evaluated.
A value that depends on the weights alone becomes an expression, whose key is a hash of how it is
computed. The expressions that the rest of the program reads are computed once, in fp32, rounded as
the policy says, and stored under their keys. The weights are then dropped.

A call with a new input shape traces the model again, using only the shapes of the weights. The same
expressions arise with the same keys, so their arrays are found among the stored ones.

A `pure_callback` is never folded: it runs at every call, even on the weights alone. Likewise
`lax.platform_dependent` picks its branch where the frozen model runs, not where it was frozen.

- `expressions`: the constant expressions, their keys, and their evaluation.
- `folding`: finds BatchNorms in a jaxpr, and the kernels that can absorb them.
- `interpreter`: runs a jaxpr on expressions in place of weights.
- `frozen`: `for_inference` itself, which decides what to fold and to store, and its result.
"""
