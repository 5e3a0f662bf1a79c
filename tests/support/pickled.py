"""Everything of mpjax's that a user may pickle, and a way to run each.

To store a release's pickles, run this file with that release and `tests` on the path:
`python -m support.pickled tests/data/objects_<release>.pickle`.
"""

import operator
import pickle
import sys

import cloudpickle
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import mpjax

X = jnp.asarray(np.random.RandomState(0).randn(16, 8), jnp.float32)
KEY = jax.random.key(0)
KEEP = "params=keep,compute=bfloat16"


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8)(nn.relu(nn.Dense(8)(x)))


@mpjax.with_policy(policy="mixed_bfloat16", rules={"Dense_1": "float32"})
class Decorated(Block):
    pass


class Linen(nn.Module):
    def setup(self):
        self.body, self.head = Block(), nn.Dense(8)

    def __call__(self, x):
        return nn.relu(self.head(self.body(x)))


class NNX(nnx.Module):
    def __init__(self, dtype=jnp.float32):
        rngs = nnx.Rngs(0)
        self.first, self.last = (nnx.Linear(8, 8, param_dtype=dtype, rngs=rngs) for _ in "12")
        self.norm = nnx.BatchNorm(8, use_running_average=True, param_dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.last(self.norm(self.first(x)) @ jnp.eye(8) / 3) @ jnp.eye(8)


class Bridged(nnx.bridge.Module):
    @nnx.bridge.compact
    def __call__(self, x):
        return x @ self.param("w", nn.initializers.normal(1.0), (8, 8))


class Equinox(eqx.Module):
    layers: list

    def __init__(self):
        self.layers = [eqx.nn.Linear(8, 8, key=jax.random.key(n)) for n in range(2)]

    def __call__(self, x):
        return jax.vmap(lambda x: self.layers[1](self.layers[0](x)))(x)


def matmul(w, x):
    return x @ w


def linen():
    return mpjax.with_policy(Linen(), "mixed_float16", rules={"body/Dense_1": "float32"})


def unbound_part():
    return linen().bind(linen().init(KEY, X)).body.unbind()[0]


def to_nnx():
    model = nnx.bridge.ToNNX(Block(), rngs=nnx.Rngs(0)).lazy_init(X)
    return mpjax.with_policy(model, "mixed_bfloat16", rules={"Dense_1": "float32"})


def non_finite_report():
    return mpjax.audit(mpjax.autocast(lambda x: jnp.log(x @ X.T).sum(), "mixed_float16"), X)


def full_report():
    def run(x):
        steps, _ = jax.lax.while_loop(  # in bf16 the product never grows
            lambda carry: (carry[0] < 9) & (carry[1][0, 0] < 1.01),
            lambda carry: (carry[0] + 1, carry[1] @ (1.003 * jnp.eye(8))),
            (0, jnp.ones((8, 8))),
        )
        heads = x.reshape(2, 8, 1, 8)
        near_ties = (1 + 1e-3 * x) @ jnp.ones((8, 8))
        attended = jax.nn.dot_product_attention(heads, heads, heads)
        return attended + steps, jnp.argmax(near_ties, 0)

    return mpjax.audit(mpjax.autocast(run, "mixed_bfloat16,attention=fused"), X)


def optimizer_state():
    tx = mpjax.with_master_weights(mpjax.with_compact_state(optax.adam(1e-2)))
    return mpjax.with_loss_scaling(tx).init(jnp.ones((64, 128), jnp.bfloat16))


def update(state):
    tx = mpjax.with_master_weights(mpjax.with_compact_state(optax.adam(1e-2)))
    params = jnp.ones((64, 128), jnp.bfloat16)
    _, state = mpjax.with_loss_scaling(tx).update(params, state, params)
    return mpjax.master_weights(state, params)


def call(model):
    return model(X)


def apply(model):
    return model.apply(model.init(KEY, X), X)


def read(report):
    assert report.table(max_rows=None) and report.to_dict()
    return report.half_share


# For each name, what makes the object and what runs it.
CASES = {
    "policy": (
        lambda: mpjax.get_policy("mixed_float8,attention=fused,output=keep"),
        lambda policy: np.array(list(str(policy).encode())),
    ),
    "linen": (linen, apply),
    "linen_rule_by_class": (
        lambda: mpjax.with_policy(Linen(), "mixed_float16", rules={Block: "mixed_bfloat16"}),
        apply,
    ),
    "linen_part": (unbound_part, apply),
    "linen_class": (lambda: type(linen()), lambda cls: apply(cls())),
    "linen_decorated": (Decorated, apply),
    "linen_decorated_class": (lambda: Decorated, lambda cls: apply(cls())),
    "nnx": (lambda: mpjax.with_policy(NNX(), "mixed_float16", rules={"last": "float32"}), call),
    "nnx_keep": (lambda: mpjax.with_policy(NNX(jnp.bfloat16), KEEP), call),
    "nnx_class": (lambda: mpjax.with_policy(NNX, "mixed_float16"), lambda cls: call(cls())),
    "nnx_split": (
        lambda: nnx.split(mpjax.with_policy(NNX(), "mixed_float16")),
        lambda parts: call(nnx.merge(*parts)),
    ),
    "to_nnx": (to_nnx, call),
    "bridge_module": (lambda: mpjax.with_policy(Bridged(), "mixed_bfloat16"), apply),
    "equinox": (
        lambda: mpjax.with_policy(Equinox(), "mixed_float16", rules={"layers/1": "float32"}),
        call,
    ),
    "equinox_class": (lambda: mpjax.with_policy(Equinox, "mixed_float16"), lambda cls: call(cls())),
    "autocast_of_a_pytree": (lambda: mpjax.autocast(Equinox(), "mixed_bfloat16"), call),
    "full_precision_of_a_pytree": (
        lambda: mpjax.full_precision(jax.tree_util.Partial(matmul, X[:8].astype(jnp.float16))),
        call,
    ),
    "frozen": (lambda: mpjax.for_inference(operator.call, NNX(), X, policy="mixed_float16"), call),
    "optimizer_state": (optimizer_state, update),
    "metrics": (
        lambda: mpjax.scaling_metrics(mpjax.with_loss_scaling(optax.sgd(1)).init(X)),
        lambda metrics: metrics.scale,
    ),
    "non_finite_report": (non_finite_report, read),
    "full_report": (full_report, read),
}


def store(path):
    """Writes the pickles of each case that this release can make, load and run."""
    stored = {}
    for name, (make, run) in CASES.items():
        for library in (pickle, cloudpickle):
            try:
                data = library.dumps(make())
                run(pickle.loads(data))
            except Exception as error:
                print(f"{name} with {library.__name__}: {error!r:.100}")
                continue
            # cloudpickle stores what it cannot import as code, which no other release can run.
            if b"_make_skeleton_class" in data or b"under_policy" in data:
                print(f"{name} with {library.__name__}: stored by value")
            elif data not in stored.setdefault(name, []):
                stored[name].append(data)
    with open(path, "wb") as file:
        pickle.dump(stored, file)


if __name__ == "__main__":
    from support import pickled  # so that the pickles name this module, and not `__main__`

    pickled.store(sys.argv[1])
