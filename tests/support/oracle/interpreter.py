"""Running a jaxpr in NumPy, since XLA takes seconds to compile what runs in milliseconds.

Primitives that NumPy lacks are left to JAX.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from mpjax._src.attention import primitives
from mpjax._src.compat.jax_dtypes import format_of, is_stored
from mpjax._src.compat.jax_rules import Devices
from mpjax._src.fused_loss import chunks
from support.oracle.primitives import IN_NUMPY

CALLS = {
    "jit",
    "closed_call",
    "eval_jaxpr",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
}
_MATMULS = {"dot_general", "conv_general_dilated"}
_CALLBACKS = {"debug_callback", "io_callback"}
_ONE_DEVICE = Devices(1, None, None, False)
# Run eagerly, these would be compiled.
BODIES = {
    "attention": functools.partial(primitives._forward, None, _ONE_DEVICE),
    "attention_jvp": primitives._unfused_jvp,
    "attention_vjp": functools.partial(primitives._backward, None, _ONE_DEVICE),
    "in_chunks": functools.partial(chunks._lowered, _ONE_DEVICE),
}


def evaluate(jaxpr, args, rounding=None, effects=None, narrowing=None):
    """Applies `rounding(eqn)`, if given, to the operands and the result of each fp32 matmul.

    Callbacks do not run. They are counted in `effects`. An fp32 array passes through `narrowing`
    just before it is rounded to fewer bits.
    """
    body = getattr(jaxpr, "jaxpr", jaxpr)
    known = [*getattr(jaxpr, "consts", ()), *args]
    values = dict(zip([*body.constvars, *body.invars], map(_to_numpy, known), strict=True))

    def read(atom):
        return np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

    with np.errstate(all="ignore"):
        for eqn in body.eqns:
            operands = [read(atom) for atom in eqn.invars]
            results = _equation(eqn, operands, rounding, effects, narrowing)
            values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in body.outvars]


def _equation(eqn, operands, rounding, effects, narrowing):
    name, params = eqn.primitive.name, eqn.params
    run = functools.partial(evaluate, rounding=rounding, effects=effects, narrowing=narrowing)
    if name in CALLS or (name == "shard_map" and params["mesh"].size == 1):
        return run(params.get("call_jaxpr") or params["jaxpr"], operands)
    if name == "cond":
        return run(params["branches"][int(operands[0])], operands[1:])
    if name == "platform_index":  # as a test may pretend that the default back end is another
        own = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
        fitting = (n for n, names in enumerate(params["platforms"]) if not names or own in names)
        return [np.asarray(next(fitting), np.int32)]
    if name == "scan":
        return _scan(params, operands, run)
    if name in _CALLBACKS and not eqn.outvars:
        if effects is not None:
            effects[name] += 1
        return []
    if rounding and name in _MATMULS and all(x.dtype == np.float32 for x in operands):
        return map(rounding(eqn), _primitive(eqn, list(map(rounding(eqn), operands))))
    return _primitive(eqn, operands, narrowing)


def _scan(params, operands, run):
    if "ft_in" in params:
        fixed, carried, _ = (len(list(part)) for part in params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    consts, carry, xs = operands[:fixed], operands[fixed:][:carried], operands[fixed + carried :]
    order, ys = -1 if params["reverse"] else 1, []
    for step in range(params["length"])[::order]:
        results = run(params["jaxpr"], [*consts, *carry, *(x[step] for x in xs)])
        carry = results[:carried]
        ys.append(results[carried:])
    stacks = zip(*ys[::order], strict=True)
    return [*carry, *((np if _are_numpy(y) else jnp).stack(y) for y in stacks)]


def _primitive(eqn, operands, narrowing=None):
    primitive, params = eqn.primitive, eqn.params
    if eqn.outvars and all(var.aval.dtype == jax.dtypes.float0 for var in eqn.outvars):
        return [np.zeros(var.aval.shape, jax.dtypes.float0) for var in eqn.outvars]
    if primitive.name.startswith("empty") and is_stored((aval := eqn.outvars[0].aval).dtype):
        return [np.zeros(aval.shape, format_of(aval.dtype))]
    if narrowing and primitive.name == "reduce_precision" and operands[0].dtype == np.float16:
        return operands  # `jax.checkpoint` flushes the subnormals of whichever values it saves
    if primitive.name in IN_NUMPY and _are_numpy(operands):
        if narrowing and primitive.name == "reduce_precision" and operands[0].dtype == np.float32:
            operands = [narrowing(operands[0])]
        results = IN_NUMPY[primitive.name](*map(_widened, operands), **params)
    elif primitive.name in BODIES or _is_plain_jax(eqn):
        types = tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in eqn.invars)
        body = _expanded(primitive, types, tuple(params.items()))
        return evaluate(body, operands, narrowing=narrowing)
    else:
        results = primitive.bind(*operands, **params)
    results = results if primitive.multiple_results else [results]
    pairs = zip(results, eqn.outvars, strict=True)
    return [_as_declared(x, var.aval, narrowing) for x, var in pairs]


def _is_plain_jax(eqn):
    """Whether it is a library's own primitive, which runs eagerly as a JAX function."""
    function = getattr(eqn.primitive.impl, "func", eqn.primitive.impl)
    return not function.__module__.startswith("jax.") and not list(jaxprs_in_params(eqn.params))


@functools.lru_cache(maxsize=4096)
def _expanded(primitive, types, params):
    run = BODIES.get(primitive.name, primitive.impl)
    return jax.make_jaxpr(lambda *operands: run(*operands, **dict(params)))(*types)


def _are_numpy(values):
    return all(isinstance(x, np.ndarray) for x in values)


def _to_numpy(x):
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.extended)
    return x if is_key else np.asarray(x)


def _is_narrow(dtype):
    return dtype.itemsize < 4 and dtype.kind not in "biu"


def _widened(x):
    return x.astype(np.float32) if _is_narrow(x.dtype) else x


def _as_declared(x, declared, narrowing):
    x, declared = _to_numpy(x), declared.update(dtype=format_of(declared.dtype))
    assert x.shape == declared.shape, (x.shape, declared)
    if narrowing and x.dtype == np.float32 and _is_narrow(declared.dtype):
        x = narrowing(x)
    return x if x.dtype == declared.dtype else x.astype(declared.dtype)
