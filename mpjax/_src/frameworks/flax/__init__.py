"""The adapters for Flax's two kinds of module.

No Linen file imports NNX, which some versions of JAX cannot load. NNX's files may import Linen's.

- `linen`: Linen's adapter, the classes that `with_policy` generates, and their interceptor.
- `linen_rules`: finds the policy of a running module, and the rules that match nothing.
- `linen_state`: casts parameters and state, and keeps scopes valid across mpjax's trace.
- `nnx`: NNX's adapter, and how NNX objects are differentiated.
- `nnx_modules`: chooses each module's policy, and runs the module's methods under that policy.
- `nnx_state`: walks and copies graphs, and writes a call's changes back.
- `bridges`: passes policies and rules through `ToLinen` and `ToNNX`.
- `float8`: restores the variables of Flax's own fp8 layers after a step with bad gradients.
"""
