"""Policies on functions."""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable
from typing import overload

import jax
import jmp

from mpjax import _callables, _frameworks
from mpjax._boundary import call, region
from mpjax._callables import Callee
from mpjax._dtypes import HALF, PyTree, is_half
from mpjax._engine.jaxprs import regions
from mpjax._engine.jaxprs.regions import Origin
from mpjax._policy import FLOAT32_POLICY, PolicyLike, policy_argument
from mpjax._stand_in import StandIn
from mpjax._trees import Args, Function, Kwargs, is_tree_node


@overload
def autocast(fn: Function, policy: PolicyLike) -> Function: ...
@overload
def autocast(*, policy: PolicyLike) -> Callable[[Function], Function]: ...
def autocast(fn: Function | None = None, policy: PolicyLike | None = None) -> Function:
    """Returns `fn` with its matmuls and convolutions in the policy's compute dtype.

    All other arithmetic stays in fp32, and floating outputs take the output dtype. `fn` is traced
    as under `jax.jit`, but arguments that are not arrays stay static. Changes to its arguments
    reach the caller. Policies nest, and the innermost wins. If `fn` is a pytree, such as a layer,
    the result is one with the same leaves.

    >>> layer = autocast(lambda w, x: jnp.tanh(x @ w), "mixed_bfloat16")
    >>> layer(jnp.ones((8, 4)), jnp.ones((2, 8))).dtype
    dtype('float32')

    Without `fn` it is a decorator: `@autocast(policy="mixed_bfloat16")`.
    """
    chosen = policy_argument("autocast", "function", fn, policy)
    if fn is None:
        return functools.partial(autocast, policy=chosen)
    return _under_policy(fn, chosen, Origin.FUNCTION)


def full_precision(fn: Function) -> Function:
    """Returns `fn` as an fp32 island under any outer policy.

    Half inputs are widened, matmuls ask for `precision=HIGHEST`, and floating outputs are fp32.
    Use it for a loss, or for one matmul that half precision cannot hold. If `fn` is a pytree, the
    result is one with the same leaves.

    >>> square = full_precision(lambda x: x @ x)
    >>> float(square(jnp.full(2, 300.0, jnp.float16)))
    180000.0
    """
    return _under_policy(fn, FLOAT32_POLICY, Origin.ISLAND)


def _under_policy(fn: Function, policy: jmp.Policy, origin: Origin) -> Function:
    _callables.require_function(fn, origin.value)
    runner = _UnderPolicy(policy, origin)
    if is_tree_node(fn) or _frameworks.is_lent(fn):
        return StandIn(fn, runner)

    def under_policy(*args: object, **kwargs: object) -> object:
        return runner(fn, args, kwargs)

    if _frameworks.is_bound(fn):
        return under_policy
    # A function's attributes may be a framework's marks; an object's are its state.
    updated = ["__dict__"] if inspect.isfunction(fn) else []
    return functools.update_wrapper(under_policy, fn, updated=updated)


@dataclasses.dataclass(frozen=True)
class _UnderPolicy:
    policy: jmp.Policy
    origin: Origin

    def __call__(self, fn: Function, args: Args, kwargs: Kwargs) -> PyTree:
        # A pytree's half leaves are inputs too. Others may be read as values, as a closure's are.
        if not _frameworks.is_lent(fn) and any(
            map(is_half, jax.tree.leaves(fn, _frameworks.is_lent))
        ):
            fn, args = operator.call, (fn, *args)
        inputs, policy = (Callee.of(fn), args, kwargs), self.policy
        if regions.mode().deferred:
            return call.on_loan(self._in_region, inputs, policy)
        if policy.compute_dtype in HALF:
            return call.converted(self._in_region, inputs, policy)
        is_island = self.origin is Origin.ISLAND
        with regions.untraced_island() if is_island else contextlib.nullcontext():
            return call.untraced(lambda: call.on_loan(self._in_region, inputs, policy), inputs)

    def _in_region(self, callee: Callee, args: Args, kwargs: Kwargs) -> object:
        return region.call_in_region(
            callee.joined(), args, kwargs, self.policy, self.origin, self.policy.output_dtype
        )
