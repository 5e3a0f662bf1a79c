"""The pass that recomputes a mask inside each scan, while, cond, jit or checkpoint that takes it.

Before:

    mask = and (ge (iota 0) (iota 1)) padding
    y    = scan[mask -> attention mask] mask

After:

    mask = and (ge (iota 0) (iota 1)) padding
    y    = scan[padding, unused -> attention (and (ge (iota 0) (iota 1)) padding)] padding mask

The `attention` pass sees one jaxpr at a time, so to it a mask that comes in as an operand is just a
dense array. With the mask's equations inside the body, it can split the mask into the parts that
kernels handle fastest: a causal or sliding window, key padding and segment ids.

Plain `jit` calls are already inlined. One that remains gets no new operands, so a mask is
recomputed inside it only if `iota` and constants suffice.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from mpjax._src.compat import jax_internals
from mpjax._src.compat.jax_internals import AnyJaxpr, Atom
from mpjax._src.ir import calls, equations, kinds
from mpjax._src.ir.calls import Body
from mpjax._src.ir.constants import MAX_STEPS, Constants, Diagonals, Fact, Ramp, is_arithmetic
from mpjax._src.ir.evaluation import Environment
from mpjax._src.ir.graph import Graph
from mpjax._src.rewrite.editor import Editor, Replacement

_CALLS = "cond", "jit", "scan", "while"
_LAYOUTS = "broadcast_in_dim", "pvary", "reshape", "squeeze", "transpose"
_MAX_BANDS = 4


class _Recipe(NamedTuple):
    """How to compute a mask: its equations in order, and the arrays that they start from."""

    eqns: list[JaxprEqn]
    from_iota: dict[Var, Ramp | Diagonals]  # the values that are rebuilt from `iota` and constants
    passed: list[Var]  # the arrays that become new operands of the call


def run(graph: Graph, edit: Editor) -> None:
    constants = Constants(graph)
    for eqn in graph.eqns:
        is_entered = kinds.is_a(eqn, kinds.Kind.REMAT) or eqn.primitive.name in _CALLS
        regions = calls.regions_in(graph.region(eqn), eqn)
        if not is_entered or not any(region.policy.fused_attention for region in regions):
            continue
        place, recipes = _place_for_more(eqn), dict[int, _Recipe]()
        for n in _unchanging(eqn):
            recipe = _recipe(graph, constants, eqn.invars[n])
            if recipe and (place is not None or not recipe.passed):
                recipes[n] = recipe
        if not recipes:
            continue
        passed = list(dict.fromkeys(var for recipe in recipes.values() for var in recipe.passed))
        call = calls.map_bodies(eqn, functools.partial(_with_masks, edit, eqn, recipes, passed))
        if passed and place is not None:
            call = jax_internals.with_more_operands(call, place, passed)
        edit.replace(eqn).add(call)


def _unchanging(eqn: JaxprEqn) -> list[int]:
    """The positions of the operands of a call that are the same in every iteration."""
    is_scan, carries = eqn.primitive.name == "scan", dict(calls.carries(eqn))
    count = jax_internals.scan_operand_counts(eqn)[0] if is_scan else len(eqn.invars)
    found = [n for n in range(count) if n not in carries]
    return found + [n for n, _ in calls.unchanged_carries(eqn)]


def _place_for_more(eqn: JaxprEqn) -> int | None:
    """The index at which new operands can be inserted into a call, or `None` if it takes none.

    A `jit` takes none. Nor does a call with any Ref among its operands, since effects refer to Refs
    by position.
    """
    if eqn.primitive.name == "jit" or not all(map(equations.is_array, eqn.invars)):
        return None
    return 1 if eqn.primitive.name == "cond" else eqn.params.get("cond_nconsts", 0)


def _recipe(graph: Graph, constants: Constants, mask: Atom) -> _Recipe | None:
    """Returns a recipe to recompute a call's operand in its body, or `None` if that is no gain.

    Recomputing helps for positions, for a mask that contains a window, and for a mask that is built
    from smaller arrays, because the `attention` pass can then see that structure.
    """
    if not isinstance(mask, Var) or not equations.is_array(mask) or graph.role(mask).is_parameter:
        return None
    recipe, worthy = _Recipe([], {}, []), dict[Var, bool]()

    def is_worth_making(var: Var) -> bool:
        """Whether a value contains positions or a window, or is built from smaller arrays."""
        if var not in worthy:
            worthy[var], eqn = False, constants.producer(var)
            if _needs_only_iota(constants.fact(var)):
                worthy[var] = True
            elif eqn and _is_mask_step(eqn) and graph.may_move(eqn) and len(worthy) < MAX_STEPS:
                grows = max(map(equations.size, eqn.invars)) < equations.size(var)
                inner = [
                    is_worth_making(x) and not _is_constant(constants, x)
                    for x in equations.variables(eqn.invars)
                ]
                worthy[var] = grows or any(inner)
        return worthy[var]

    def add(var: Var) -> None:
        fact, eqn = constants.fact(var), constants.producer(var)
        if var in recipe.from_iota or var in recipe.passed or eqn in recipe.eqns:
            return
        if fact is not None and _needs_only_iota(fact):
            recipe.from_iota[var] = fact
        elif eqn and is_worth_making(var):
            for operand in equations.variables(eqn.invars):
                add(operand)
            recipe.eqns.append(eqn)
        else:
            recipe.passed.append(var)

    if _is_constant(constants, mask) or not is_worth_making(mask):
        return None
    add(mask)
    has_window = mask in recipe.from_iota or any(
        isinstance(x, Diagonals) for x in recipe.from_iota.values()
    )
    # Each array that is passed in for the mask may be saved as a residual, so it must be no larger
    # than the mask. A loop sums that array's cotangent in the array's dtype, so a float array must
    # be fp32, unless the mask has only a few possible values.
    is_small = all(_bytes(var) <= _bytes(mask) for var in recipe.passed)
    sums_in_float32 = all(equations.is_float32(x) for x in recipe.passed if equations.is_inexact(x))
    is_useful = constants.few_values(mask) or (has_window and sums_in_float32)
    return recipe if is_small and is_useful else None


def _bytes(var: Var) -> int:
    return equations.size(var) * equations.dtype(var).itemsize


def _is_mask_step(eqn: JaxprEqn) -> bool:
    moves = eqn.primitive.name in (*_LAYOUTS, *kinds.VALUE_PRESERVING)
    return is_arithmetic(eqn) or (moves and len(eqn.invars) == 1)


def _is_constant(constants: Constants, var: Var) -> bool:
    return isinstance(fact := constants.fact(var), Ramp) and not fact.slopes


def _needs_only_iota(fact: Fact) -> bool:
    """Whether `_from_iota` can compute an array from this description in a few steps."""
    if isinstance(fact, Diagonals):
        return len(_edges(fact)) <= _MAX_BANDS
    return fact is not None


def _edges(fact: Diagonals) -> np.ndarray:
    """The indices of the diagonals at which the value changes."""
    return np.flatnonzero(fact.values[1:] != fact.values[:-1]) + 1


def _with_masks(
    edit: Editor, call: JaxprEqn, recipes: dict[int, _Recipe], passed: list[Var], body: Body
) -> AnyJaxpr:
    """Returns a call's body with `passed` as new leading inputs, and its masks recomputed."""
    if not body.gives_results:  # the condition of a `while`
        return body.jaxpr
    jaxpr, renamed = jax_internals.body_of(body.jaxpr), dict[Var, Atom]()
    # `Replacement` serves only to build equations here, and needs an equation to take their source
    # line from. `site` is a dummy for that: it has no scopes, since the call applies them, and it
    # is a `copy`, since a `jit` would add a scope of its own.
    site = equations.without_scopes(call).replace(primitive=lax.copy_p)
    new = Replacement(edit.graph, site, (), ())
    inputs = [Var(var.aval) for var in passed]
    for var, operand in zip(jaxpr.invars, body.operands or (), strict=False):
        if (recipe := recipes.get(operand)) is None:
            continue
        make = functools.partial(_run_recipe, recipe, call.invars[operand])
        given = [inputs[passed.index(each)] for each in recipe.passed]
        (mask,) = new.splice(jax_internals.trace_like(call, make, [x.aval for x in given]), given)
        # The new mask replaces the input only if their types print alike: the same dtype, shape,
        # sharding and varying mesh axes.
        if mask.aval.str_short() == var.aval.str_short():
            renamed[var] = mask
    eqns = [*new.eqns, *(equations.substituted(eqn, renamed) for eqn in jaxpr.eqns)]
    info = jaxpr.debug_info.with_unknown_names() if inputs else jaxpr.debug_info
    jaxpr = jaxpr.replace(eqns=eqns, invars=[*inputs, *jaxpr.invars], debug_info=info)
    return jax_internals.with_body(body.jaxpr, jaxpr)


def _run_recipe(recipe: _Recipe, mask: Atom, *passed: Array) -> list[Array]:
    """Runs a recipe on the arrays that are passed in."""
    values = Environment(recipe.passed, passed)
    values.update(
        {var: _from_iota(fact, equations.aval(var)) for var, fact in recipe.from_iota.items()}
    )
    values.run(recipe.eqns, lambda eqn, operands: [eqn.primitive.bind(*operands, **eqn.params)])
    return values.read([mask])


def _from_iota(fact: Ramp | Diagonals, aval: ShapedArray) -> Array:
    """Computes an array from its description, with `iota`."""

    def full(value: float) -> Array:
        return lax.full(aval.shape, np.asarray(value).astype(aval.dtype), aval.dtype)

    if isinstance(fact, Ramp):
        terms = (
            lax.broadcasted_iota(aval.dtype, aval.shape, n) * full(slope)
            for n, slope in fact.slopes
        )
        built = sum(terms, full(fact.start))
    else:
        row, column = (lax.broadcasted_iota(jnp.int32, aval.shape, n) for n in fact[:2])
        built = full(fact.values[0])
        for n in _edges(fact):
            built = lax.select(row - column >= int(fact.distances[n]), full(fact.values[n]), built)
    return jax_internals.typed_as(built, aval)
