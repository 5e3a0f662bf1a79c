"""Models that put a case between two matmuls, since that is where the engine rewrites.

Each host gives `(params, model, run, convert)`: `run(model, params, x)` returns `(result, state)`,
and `convert(model, policy)` is the public call under test.

The input and both matmuls are on a grid. So the case receives the same values and cotangents in
every precision, and a ReLU, a maximum or an fp8 quantiser decides the same.
"""

from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import mpjax
from support.oracle.comparison import on_grid
from support.stock.case import SIZES

_STATE = ["batch_stats", "cache", "intermediates", "_overwrite_with_gradient"]
_WIDEST = 64


class Layout(NamedTuple):
    sizes: str
    vmap: str | None = None  # "inside" or "outside" the policy
    axis: int = 0

    def __str__(self):
        return self.sizes + (f"-{self.vmap}-{self.axis}" if self.vmap else "")

    def inner(self, fn, vmap=jax.vmap):
        return vmap(fn, self.axis) if self.vmap == "inside" else fn


def functions_to_compare(host, case, layout, policy):
    """Returns the plain function, the converted one and their arguments."""
    sizes = SIZES[layout.sizes]
    shape = [getattr(sizes, axis) for axis in case.axes]
    mapped = [*shape[: layout.axis], sizes.v, *shape[layout.axis :]] if layout.vmap else shape
    x = on_grid(0, mapped, 1 / 2, 3)
    seen = jax.ShapeDtypeStruct(mapped if layout.vmap == "inside" else shape, x.dtype)
    width = seen.shape[-1]
    outer = on_grid(1, (width, width), 1 / 4, 2), on_grid(2, (_WIDEST, 8), 1 / 4, 2)
    params, model, run, convert = host(case, sizes, layout, outer, seen)

    def function(model):
        def call(params, x):
            return run(model, params, x)

        return jax.vmap(call, (None, layout.axis)) if layout.vmap == "outside" else call

    return function(model), function(convert(model, policy)), (params, x)


def _between(first, last, call, x):
    result = call(x @ first)
    y, *rest = result if isinstance(result, tuple) else (result,)
    return y @ last[: y.shape[-1]], *rest


def _filled(types):
    """Random variables: `init` would be slow, and its zeros and ones hide missing terms."""
    random = np.random.RandomState(0)

    def fill(path, leaf):
        name = jax.tree_util.keystr(path)
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        if leaf.dtype == bool:
            return random.rand(*leaf.shape) < 0.6
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return np.full(leaf.shape, 2, leaf.dtype)  # a cache is partly full
        if "amax_history" in name:
            return np.full(leaf.shape, 28.0, leaf.dtype)
        values = np.asarray(random.randn(*leaf.shape) / 4, leaf.dtype)
        return np.exp(values) if "scale" in name or "var" in name else values

    return jax.device_put(jax.tree.map_with_path(fill, types))


def function_host(case, sizes, layout, outer, x):
    def model(params, x):
        return _between(*params, layout.inner(lambda x: case.call(None, x)), x), ()

    return outer, model, lambda model, params, x: model(params, x), mpjax.autocast


class _LinenHost(nn.Module):
    layer: nn.Module
    call: Any
    widths: tuple

    @nn.compact
    def __call__(self, x):
        first = self.param("first", nn.initializers.zeros, self.widths[0])
        last = self.param("last", nn.initializers.zeros, self.widths[1])
        return _between(first, last, lambda x: self.call(self.layer, x), x)


def linen_host(case, sizes, layout, outer, x):
    def vmap(fn, axis):
        axes, split = (
            {"params": None} | dict.fromkeys(_STATE, 0),
            {"params": False, "dropout": True},
        )
        return nn.vmap(fn, variable_axes=axes, split_rngs=split, in_axes=axis)

    model = _LinenHost(case.build(sizes), layout.inner(case.call, vmap), [w.shape for w in outer])
    key = jax.random.key(0)
    state = _filled(jax.eval_shape(model.init, {"params": key, "dropout": key}, x))
    params = state.pop("params") | {"first": outer[0], "last": outer[1]}

    def run(model, params, x):
        return model.apply({"params": params, **state}, x, rngs={"dropout": key}, mutable=_STATE)

    return params, model, run, mpjax.with_policy


class _NNXHost(nnx.Module):
    def __init__(self, layer, call, outer):
        self.layer, self.call = layer, call
        self.first, self.last = map(nnx.Param, outer)

    def __call__(self, x):
        return _between(self.first[...], self.last[...], lambda x: self.call(self.layer, x), x)


def _changeable(module):
    kinds = nnx.Any(nnx.BatchStat, nnx.Cache, nnx.Intermediate)
    return jax.tree.leaves(nnx.state(module, kinds))


def nnx_host(case, sizes, layout, outer, x):
    def vmap(fn, axis):
        def one(layer, x):  # each example changes a copy of the layer's state
            layer = nnx.clone(layer)
            result = fn(layer, x)
            return *(result if isinstance(result, tuple) else (result,)), _changeable(layer)

        return lambda layer, x: jax.vmap(lambda x: one(layer, x), axis)(x)

    graph, types = jax.eval_shape(lambda: nnx.split(case.build(sizes, nnx.Rngs(0))))
    layer = nnx.merge(graph, _filled(types))
    model = _NNXHost(layer, layout.inner(case.call, vmap), jax.device_put(outer))

    def run(model, params, x):
        model = nnx.clone(model)
        nnx.update(model, params)
        return model(x), _changeable(model)

    return nnx.to_pure_dict(nnx.state(model, nnx.Param)), model, run, mpjax.with_policy


class _EquinoxHost(eqx.Module):
    layer: eqx.Module
    first: jax.Array
    last: jax.Array
    call: Any = eqx.field(static=True)

    def __call__(self, x):
        return _between(self.first, self.last, lambda x: self.call(self.layer, x), x)


def equinox_host(case, sizes, layout, outer, x):
    def parts(model):
        """The initial values of a state are no parameters."""
        return eqx.partition(
            model, eqx.is_inexact_array, is_leaf=lambda x: isinstance(x, eqx.nn.StateIndex)
        )

    def vmap(fn, axis):
        return lambda layer, x: jax.vmap(lambda x: fn(layer, x), axis)(x)

    arrays, rest = parts(case.build(sizes))
    layer = eqx.combine(_filled(arrays), rest, is_leaf=lambda x: isinstance(x, eqx.nn.StateIndex))
    model = _EquinoxHost(layer, *jax.device_put(outer), layout.inner(case.call, vmap))

    def run(model, params, x):
        arrays, rest = parts(model)
        arrays = jax.tree.unflatten(jax.tree.structure(arrays), params)
        return eqx.combine(arrays, rest, is_leaf=lambda x: isinstance(x, eqx.nn.StateIndex))(x), ()

    return jax.tree.leaves(parts(model)[0]), model, run, mpjax.with_policy


def haiku_host(case, sizes, layout, outer, x):
    key = jax.random.key(0)

    def layer(x):
        return case.call(case.build(sizes), x)

    def vmap(fn, axis):
        def mapped(x):  # each example changes a copy of the layer's state
            one = hk.transform_with_state(fn)
            initial, updater = hk.lift_with_state(one.init)
            updater.ignore_update()
            variables = initial(key, jnp.take(x, 0, axis))
            return jax.vmap(lambda x: one.apply(*variables, key, x)[0], axis)(x)

        return mapped

    @hk.transform_with_state
    def model(x):
        first = hk.get_parameter("first", outer[0].shape, init=jnp.zeros)
        last = hk.get_parameter("last", outer[1].shape, init=jnp.zeros)
        return _between(first, last, layout.inner(layer, vmap), x)

    params, state = _filled(jax.eval_shape(model.init, key, x))
    params["~"] = {"first": outer[0], "last": outer[1]}
    return (
        params,
        model,
        lambda model, params, x: model.apply(params, state, key, x),
        mpjax.with_policy,
    )
