"""Optimizers with and without `with_compact_state`, on synthetic gradients. It prints a table."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import mpjax

SHAPE = 32, 256
ROWS, COLUMNS = (1000.0 ** -np.random.default_rng(0).random(x) for x in ((32, 1), (1, 256)))
# Each gives the factor of a normal gradient, from a uniform array and the step.
GRADIENTS = {
    "Ordinary": lambda chance, step: 1,
    "Of size 1e-12": lambda chance, step: 1e-12,
    "Sparse, with 2% not zero": lambda chance, step: chance < 0.02,
    "Rows that differ by up to 1,000 times": lambda chance, step: ROWS,
    "Columns that do": lambda chance, step: COLUMNS,
    "Both, with 10% not zero": lambda chance, step: ROWS * COLUMNS * (chance < 0.1),
    "Such columns, shrinking by 0.3% a step": lambda chance, step: COLUMNS * 0.997**step,
}


def totals(tx, factor, steps):
    def turn(carry, step):
        state, total, size, largest = carry
        first, second = jax.random.split(jax.random.fold_in(jax.random.key(0), step))
        grads = jax.random.normal(first, SHAPE) * factor(jax.random.uniform(second, SHAPE), step)
        x, state = tx.update(grads, state, zeros)
        return (state, total + x, size + abs(x), jnp.maximum(largest, abs(x).max())), None

    zeros = jnp.zeros(SHAPE)
    return jax.lax.scan(turn, (tx.init(zeros), zeros, zeros, 0.0), jnp.arange(steps))[0][1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="adam", help="the name of one in optax")
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    tx = getattr(optax, args.optimizer)(1.0)
    print(
        "| Gradients | Error of the summed updates | Worst drift of a row's or column's step size "
        "| Largest update, over fp32's |\n|---|---|---|---|"
    )
    for name, factor in GRADIENTS.items():
        total, size, largest = totals(mpjax.with_compact_state(tx), factor, args.steps)
        exact = totals(tx, factor, args.steps)
        error = jnp.linalg.norm(total - exact[0]) / jnp.linalg.norm(exact[0])
        drift = max(abs(size.sum(n) / exact[1].sum(n) - 1).max() for n in (0, 1))
        print(f"| {name} | {error:.1%} | {drift:.1%} | {largest / exact[2]:.2f} |")


if __name__ == "__main__":
    main()
