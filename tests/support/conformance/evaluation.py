"""Running a jaxpr in NumPy, on all the devices of a `shard_map` in step.

A value is a list with an array for each device. Our primitives run as their bodies in plain JAX.
"""

import functools

import jax
import numpy as np
from jax.extend.core import Literal

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_dtypes import format_of
from support.oracle.interpreter import BODIES, CALLS
from support.oracle.primitives import IN_NUMPY

_IN_NUMPY = {
    **IN_NUMPY,
    **dict.fromkeys(["pvary", "copy", "reshard"], lambda x, **_: x),
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),
    "debug_callback": lambda *_, **__: [],
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
}


def evaluate(jaxpr, args):
    with np.errstate(all="ignore"):
        return [x for (x,) in _run(jaxpr, [[np.asarray(x)] for x in args], [{}])]


def _run(jaxpr, args, devices):
    """Each device is its position along the manual axes."""
    body = jax_internals.body_of(jaxpr)
    consts = [[np.asarray(x)] * len(devices) for x in jax_internals.consts_of(jaxpr)]
    values = dict(zip([*body.constvars, *body.invars], [*consts, *args], strict=True))

    def read(atom):
        if isinstance(atom, Literal):
            return [np.asarray(atom.val, atom.aval.dtype)] * len(devices)
        return values[atom]

    for eqn in body.eqns:
        results = _equation(eqn, list(map(read, eqn.invars)), devices)
        for var, result in zip(eqn.outvars, results, strict=True):
            assert (result[0].shape, result[0].dtype) == (var.aval.shape, _dtype(var)), eqn
            values[var] = result
    return list(map(read, body.outvars))


def _equation(eqn, operands, devices):
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return _run(params.get("call_jaxpr") or params["jaxpr"], operands, devices)
    if name == "scan":
        return _scan(eqn, operands, devices)
    if name == "shard_map":
        return _shard_map(params, operands, devices)
    if name == "psum_invariant":
        return [_psum(x, params["axes"], devices) for x in operands]
    each = [_on_one_device(eqn, [x[n] for x in operands]) for n in range(len(devices))]
    return list(zip(*each, strict=True))


def _on_one_device(eqn, operands):
    primitive, params = eqn.primitive, eqn.params
    if primitive.name == "cond":
        return evaluate(params["branches"][int(operands[0])], operands[1:])
    if eqn.outvars and all(var.aval.dtype == jax.dtypes.float0 for var in eqn.outvars):
        return [np.zeros(var.aval.shape, jax.dtypes.float0) for var in eqn.outvars]
    if primitive.name in _IN_NUMPY:
        wide = (np.float32(x) if _is_narrow(x.dtype) else x for x in operands)
        results = _IN_NUMPY[primitive.name](*map(np.asarray, wide), **params)
    elif primitive.name in BODIES or primitive.impl.__module__.startswith("mpjax"):
        types = tuple((x.aval.shape, x.aval.dtype) for x in eqn.invars)
        return evaluate(_body(primitive, types, tuple(params.items())), operands)
    else:
        results = primitive.bind(*operands, **params)
    results = results if primitive.multiple_results else [results]
    return [np.asarray(x).astype(_dtype(v)) for x, v in zip(results, eqn.outvars, strict=True)]


def _dtype(var):
    return format_of(var.aval.dtype)


def _is_narrow(dtype):
    return dtype.itemsize < 4 and dtype.kind not in "biu"


@functools.cache
def _body(primitive, types, params):
    body = functools.partial(BODIES.get(primitive.name, primitive.impl), **dict(params))
    return jax.make_jaxpr(body)(*(jax.ShapeDtypeStruct(*each) for each in types))


def _scan(eqn, operands, devices):
    fixed, carried = jax_internals.scan_operand_counts(eqn)
    consts, carry, xs = operands[:fixed], operands[fixed:][:carried], operands[fixed + carried :]
    order, ys = -1 if eqn.params["reverse"] else 1, []
    for turn in range(eqn.params["length"])[::order]:
        sliced = [[np.asarray(own[turn]) for own in x] for x in xs]
        results = _run(eqn.params["jaxpr"], [*consts, *carry, *sliced], devices)
        carry = results[:carried]
        ys.append(results[carried:])
    stacks = zip(*ys[::order], strict=True)
    return [*carry, *(list(map(np.stack, zip(*y, strict=True))) for y in stacks)]


def _shard_map(params, operands, devices):
    (axis,) = params["newly_manual_axes"]
    size = params["mesh"].shape[axis]

    def dimension(spec):
        return next((n for n, axes in enumerate(spec) if axis in jax.tree.leaves(axes)), None)

    def split(x, n):
        return [
            part for own in x for part in ([own] * size if n is None else np.split(own, size, n))
        ]

    def joined(x, n):
        groups = [x[start : start + size] for start in range(0, len(x), size)]
        return [parts[0] if n is None else np.concatenate(parts, n) for parts in groups]

    inner = [{**device, axis: n} for device in devices for n in range(size)]
    args = list(map(split, operands, map(dimension, params["in_specs"])))
    return list(
        map(joined, _run(params["jaxpr"], args, inner), map(dimension, params["out_specs"]))
    )


def _psum(x, axes, devices):
    groups = [[n for axis, n in device.items() if axis not in axes] for device in devices]
    return [
        np.sum([own for own, other in zip(x, groups, strict=True) if other == group], 0, x[0].dtype)
        for group in groups
    ]
