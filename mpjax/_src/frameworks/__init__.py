"""Connects mpjax to the frameworks that models are written in.

The rest of the package knows no framework. It asks `interface`, which imports a framework's adapter
once the user has imported that framework.

- `interface`: the `Adapter` and `CallState` base classes, and the questions put to all adapters.
- `tags`: what a wrapped module stores about its policy and its path.
- `common`: the code that several adapters share.
- `equinox`, `haiku`: one adapter each.
- `flax/`: the adapters for Linen and NNX, and the bridges between them.
"""
