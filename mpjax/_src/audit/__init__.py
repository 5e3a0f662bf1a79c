"""`mpjax.audit`: how far a call under a policy is from fp32, why, and what to change.

The call is traced twice: as it really runs, and with its policies marked on the equations but not
applied (the "marked trace"). Probes, which are identity primitives, are put into the marked trace
wherever a policy would round, and an interpreter runs it op by op in true fp32. That run is the
reference. The same interpreter can round at chosen probes alone, which is how an error is traced to
its cause. The probes come from the analysis that the rewrite itself uses, so the report agrees with
the rewrite on every matmul.

The method has limits:

- It sees one batch and one run. Op by op every rounding happens, whereas XLA may leave some out
  under `jit`. If a few roundings dominate, the error can halve or double there.
- The reference is fp32, so a problem that is ill-conditioned there too goes unseen. Kernels and
  callbacks keep their own dtypes in it, and it reads the same half parameters and inputs.
- A healthy program runs up to about twenty times, and finding a culprit takes a logarithmic number
  of runs more. Callbacks repeat, and each run compiles the program's loops again. With a loss it
  can need about twice the memory of a jitted fp32 step.
- It records through `jax.debug.callback`, which needs JAX's CPU back end beside the device's.

Each file imports only those above it:

- `sites`: the places that round, the statistics of their values, and the report's rows.
- `program`: traces the user's call, and finds the weights to differentiate.
- `interpreter`: runs a jaxpr op by op, and logs loop counts and `top_k` choices.
- `probes`: the two passes that put probes into a jaxpr, and what the policy's own passes did.
- `reference`: interpreters that run in fp32, with or without simulated rounding.
- `comparison`: makes the reference runs, and measures the real program against them.
- `parts`: finds single rows and gradients that are wrong, though the overall error is small.
- `blame`: divides an error among the places that round.
- `non_finite`: follows a NaN or inf back to where it arose.
- `repairs`: writes `rules=` that fix overflows, or that meet a tolerance.
- `advice`: weighs all findings into a verdict and a list of advice.
- `report`: `audit` itself, and its `Report` as text, HTML and a plot.
"""
