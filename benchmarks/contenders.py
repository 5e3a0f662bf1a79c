"""The ways of training a model in half precision that the benchmarks compare.

fp32             the model as written
hand-bf16/fp16   Flax's `dtype=` on every layer; in fp16, with Flax's DynamicScale
jmp-bf16         the usual jmp recipe: cast the parameters and inputs
mpjax-bf16/fp16  `with_policy`; in fp16, with `mpjax.optimizer`
mpjax-fp8        the same, with mixed_float8
mpjax-...-half   the same, with activations=half
mpjax-...-fused  the same, with attention=fused
mpjax-...-fast   the `fast_` preset, with `mpjax.optimizer` and `mpjax.value_and_grad`
mpjax-...-master `mpjax.optimizer` with bf16 parameters, and so with master weights
mpjax-...-lean   the same, with 8-bit moments
mpjax-...-stochastic  the same, with stochastic weights
mpjax-...-accumulate  the same, with eight batches to an update
mpjax-...-clipped     the same, with the gradients clipped by their global norm
hand-bf16-fused  by hand, with the model edited to call cuDNN's attention; NVIDIA GPUs only
hand-bf16-fused-chunked  that, with the output layer and the loss edited to run in chunks
hand-fp8-fused   hand-bf16-fused, edited to use Flax's fp8 matmul with delayed scaling
mpjax-fp16-plain   with plain `jax.grad` and no wrapper, so that each matmul scales for itself
mpjax-fp16-bare    the same with gradients=off, to show what scaling costs
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import jmp
import optax
from flax.training.dynamic_scale import DynamicScale

import mpjax

NAMES = (
    *("fp32", "hand-bf16", "jmp-bf16", "mpjax-bf16", "mpjax-bf16-half"),
    *("hand-bf16-fused", "hand-bf16-fused-chunked", "mpjax-bf16-fused", "mpjax-bf16-fused-half"),
    *("mpjax-bf16-fast", "mpjax-bf16-fast-master", "mpjax-bf16-fast-lean"),
    "mpjax-bf16-fast-lean-stochastic",
    "mpjax-bf16-fast-lean-stochastic-accumulate",
    "mpjax-bf16-fast-lean-stochastic-accumulate-clipped",
    *("hand-fp8-fused", "mpjax-fp8", "mpjax-fp8-fused", "mpjax-fp8-fused-half"),
    "mpjax-fp8-fast",
    *("hand-fp16", "mpjax-fp16", "mpjax-fp16-half", "mpjax-fp16-fused", "mpjax-fp16-bare"),
    "mpjax-fp16-plain",
)
_OPTIONS = {
    "half": ",activations=half",
    "fused": ",attention=fused",
    "bare": ",gradients=off",
    "master": ",params=bfloat16",
    "lean": ",params=bfloat16",
}
_SETTINGS = {
    "lean": {"moments": "int8"},
    "stochastic": {"weights": "stochastic"},
    "accumulate": {"accumulate": 8},
}
_HALF = {"bf16": "bfloat16", "fp16": "float16", "fp8": "float8"}
_FP8_STATE = "_overwrite_with_gradient"


class Contender:
    """`build(dtype)` makes the model. A state is (params, other variables, optimizer, scale)."""

    def __init__(self, name, build, tx=None, training=None):
        self.name, self._build, self._training = name, build, training or {}
        self._way, self._half = [*name.split("-"), None][:2]
        self._options = name.split("-")[2:]
        tx = tx or optax.adamw(1e-4)
        if "clipped" in self._options:
            tx = optax.chain(optax.clip_by_global_norm(1.0), tx)
        is_fp16 = name.startswith("mpjax-fp16") and {"bare", "plain"}.isdisjoint(self._options)
        self._scales_loss = is_fp16 or not {"fast", "lean"}.isdisjoint(self._options)
        settings = {k: x for each in self._options for k, x in _SETTINGS.get(each, {}).items()}
        self.tx = mpjax.optimizer(tx, **settings) if self._scales_loss else tx
        self.step = jax.jit(self._step, donate_argnums=0)

    def _model(self):
        if self._way == "hand":
            model = self._build(jnp.dtype("float16" if self._half == "fp16" else "bfloat16"))
            edits = {"dot": nn.fp8_ops.Fp8DirectDotGeneralOp} if self._half == "fp8" else {}
            return model.clone(fused=True, **edits) if self._options else model
        model = self._build(None)
        if self._way != "mpjax":
            return model
        return mpjax.with_policy(model, self._policy)

    @property
    def _policy(self):
        preset = f"{'fast' if 'fast' in self._options else 'mixed'}_{_HALF[self._half]}"
        return preset + "".join(_OPTIONS.get(each, "") for each in self._options)

    def init(self, x, seed=0, params=None):
        """Given `params`, a jitted call draws none of its own."""
        model = self._model()
        if isinstance(model, nn.Module):
            self._apply, rest = model.apply, dict(model.init(jax.random.key(seed), x))
            drawn = rest.pop("params")
        else:
            # Plain arrays, so that every contender differentiates with JAX and none with NNX.
            (drawn, treedef), rest = jax.tree.flatten(model), {}
            self._apply = lambda v, x, **_: (treedef.unflatten(v["params"])(x), {})
        params = drawn if params is None else optax.tree.cast_like(params, drawn)
        return (
            params,
            rest,
            self.tx.init(params),
            DynamicScale() if self.name == "hand-fp16" else None,
        )

    def loss(self, params, rest, x, y, **kwargs):
        if "chunked" in self._options:
            return self._apply({"params": params}, x, y), {}
        if self._way == "jmp":
            params, x = jmp.get_policy(f"c={_HALF[self._half]}").cast_to_compute((params, x))
        logits, new = self._apply({"params": params, **rest}, x, mutable=["batch_stats"], **kwargs)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits.astype(jnp.float32), y
        ).mean(), new

    def gradients(self, state, x, y):
        """Returns (loss, new variables), gradients, and DynamicScale's results if it is used."""
        params, rest, opt_state, scale = state
        loss = functools.partial(self.loss, rest=rest, x=x, y=y, **self._training)
        if self.name == "hand-fp16":
            scale, finite, value, grads = scale.value_and_grad(loss, has_aux=True)(params)
            return value, grads, (scale, finite)
        if self._scales_loss:
            return *mpjax.value_and_grad(loss, opt_state, has_aux=True)(params), None
        if _FP8_STATE in rest:  # whose "gradient" is its next value
            value, (grads, new) = jax.value_and_grad(
                lambda params, rest: loss(params, rest=rest), (0, 1), has_aux=True
            )(params, rest)
            return (value[0], new), grads, None
        return *jax.value_and_grad(loss, has_aux=True)(params), None

    def _step(self, state, x, y):
        params, rest, opt_state, scale = state
        (loss, new), grads, scaling = self.gradients(state, x, y)
        updates, new_opt_state = self.tx.update(grads, opt_state, params)
        after = optax.apply_updates(params, updates), new_opt_state
        if scaling:
            scale, finite = scaling
            after = jax.tree.map(functools.partial(jnp.where, finite), after, (params, opt_state))
        return (after[0], {name: new[name] for name in rest}, after[1], scale), loss
