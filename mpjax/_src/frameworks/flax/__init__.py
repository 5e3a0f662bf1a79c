"""The adapters for Flax's two kinds of module.

No Linen file imports NNX, which some versions of JAX cannot load. NNX's files may import Linen's.

- `linen`: Linen's adapter, the classes that `with_policy` generates, and their interceptor.
- `linen_rules`: finds the policy of a running module, and the rules that match nothing.
- `linen_state`: casts parameters and state, and keeps scopes valid across our trace.
- `nnx`: NNX's adapter, and its gradients.
- `nnx_modules`: chooses each module's policy, and runs its methods under that.
- `nnx_state`: walks and copies graphs, and writes a call's changes back.
- `bridges`: passes policies and rules through `ToLinen` and `ToNNX`.
- `float8`: keeps the variables of Flax's own fp8 layers as they were after a bad step.
"""
