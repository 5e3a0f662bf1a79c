"""An NNX transformer on characters, in bf16 but for one module that a rule keeps in fp32."""

import jax.numpy as jnp
import numpy as np
import optax
import text
from flax import nnx

import mpjax

WIDTH, LENGTH = 64, 32


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs)
        self.norms = nnx.List(nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.up, self.down = nnx.Linear(WIDTH, 256, rngs=rngs), nnx.Linear(256, WIDTH, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.norms[0](x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.positions = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (128, LENGTH))
        self.blocks = nnx.List(Block(rngs) for _ in range(2))
        self.norm, self.head = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.Linear(WIDTH, 128, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.head(self.norm(x))


def cross_entropy(model, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()


@nnx.jit
def train_step(model, optimizer, x, y):
    loss, grads = mpjax.value_and_grad(cross_entropy, optimizer)(model, x, y)
    optimizer.update(model, grads)
    return loss


def main():
    (train, held_out), rng = text.characters(), np.random.default_rng(0)
    model = mpjax.with_policy(Transformer(nnx.Rngs(0)), "mixed_bfloat16", rules={"head": "float32"})
    optimizer = nnx.Optimizer(model, mpjax.with_loss_scaling(optax.adamw(3e-3)), wrt=nnx.Param)
    for step in range(200):
        loss = train_step(model, optimizer, *text.batch(train, rng, 16, LENGTH))
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss:.3f}")
    loss = nnx.jit(cross_entropy)(model, *text.batch(held_out, rng, 128, LENGTH))
    print(f"held-out loss: {loss:.3f}")


if __name__ == "__main__":
    main()
