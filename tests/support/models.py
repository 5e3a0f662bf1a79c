"""One small model, written in Linen and in NNX, behind one interface."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from support.helpers import normal

X = normal(1, 4, 8)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8, name="wo")(jnp.tanh(nn.Dense(8, dtype=jnp.float32, name="wi")(x)))


class LinenEncoder(nn.Module):
    def setup(self):
        self.first, self.second = LinenBlock(), LinenBlock()

    def __call__(self, x):
        return self.second(self.first(x))


class LinenModel(nn.Module):
    def setup(self):
        self.encoder, self.head = LinenEncoder(), nn.Dense(3)

    def __call__(self, x):
        return self.head(self.encode(x))

    def encode(self, x):
        return self.encoder(x)

    def gram(self, x):
        return x @ x.T

    def first_only(self, x):
        return self.encoder.first(x)


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.wi = nnx.Linear(8, 8, dtype=jnp.float32, rngs=rngs)
        self.wo = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return self.wo(jnp.tanh(self.wi(x)))


class NNXEncoder(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = NNXBlock(rngs), NNXBlock(rngs)

    def __call__(self, x):
        return self.second(self.first(x))


class NNXModel(nnx.Module):
    def __init__(self, rngs):
        self.encoder, self.head = NNXEncoder(rngs), nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.encode(x))

    def encode(self, x):
        return self.encoder(x)

    def gram(self, x):
        return x @ x.T

    def first_only(self, x):
        return self.encoder.first(x)


class Linen:
    Model, Block, Dense = LinenModel, LinenBlock, nn.Dense

    @staticmethod
    def build(cls=LinenModel):
        return cls()

    @staticmethod
    def params(model):
        return model.init(jax.random.key(0), X)["params"]

    @staticmethod
    def ready(model):
        """The model with its variables, as NNX keeps them."""
        return model.bind(model.init(jax.random.key(0), X))


class NNX:
    Model, Block, Dense = NNXModel, NNXBlock, nnx.Linear

    @staticmethod
    def build(cls=NNXModel):
        return cls(nnx.Rngs(0))

    @staticmethod
    def params(model):
        return nnx.to_pure_dict(nnx.state(model, nnx.Param))

    @staticmethod
    def ready(model):
        return model
