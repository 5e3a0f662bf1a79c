"""The adapters for Flax's two kinds of module.

No Linen file imports NNX, which some versions of JAX cannot load. NNX's files may import Linen's.

- `linen`: Linen's adapter, and the classes that `with_policy` generates.
- `linen_methods`: the interceptor that runs each method under its policy.
- `linen_rules`: finds the policy of a running module, and the rules that match nothing.
- `linen_state`: casts parameters and state, and keeps scopes valid across our trace.
- `nnx`: NNX's adapter, and its gradients.
- `nnx_modules`: chooses each module's policy, and copies the graph into generated classes.
- `nnx_methods`: runs each method under its policy.
- `nnx_state`: walks and copies graphs, and writes a call's changes back.
- `bridges`: passes policies and rules through `ToLinen` and `ToNNX`.
- `float8`: keeps the variables of Flax's own fp8 layers as they were after a bad step.
"""
