"""The public functions that put a policy on a function or on a model of any framework."""

import functools
from collections.abc import Callable
from typing import TypeVar, overload

import jmp

from mpjax._src.call import callables
from mpjax._src.frameworks import interface
from mpjax._src.ir.regions import Origin
from mpjax._src.policy import FLOAT32_POLICY, PolicyLike, policy_argument
from mpjax._src.rules import GivenPolicy, RulesLike, parse_rules
from mpjax._src.util.objects import attributes
from mpjax._src.util.trees import Function

M = TypeVar("M")


@overload
def autocast(fn: Function, policy: PolicyLike) -> Function: ...
@overload
def autocast(*, policy: PolicyLike) -> Callable[[Function], Function]: ...
def autocast(fn: Function | None = None, policy: PolicyLike | None = None) -> Function:
    """Returns `fn` with its matmuls and convolutions in the policy's compute dtype.

    All other arithmetic stays in fp32, and floating outputs take the output dtype. `fn` is traced
    as under `jax.jit`, but non-array arguments stay static, and changes to arguments reach the
    caller. The innermost policy wins. If `fn` is a pytree, such as a layer, the result has the same
    leaves.

    Without `fn`, it is a decorator: `@autocast(policy="mixed_bfloat16")`.

    Examples:
      >>> layer = autocast(lambda w, x: jnp.tanh(x @ w), "mixed_bfloat16")
      >>> layer(jnp.ones((8, 4)), jnp.ones((2, 8))).dtype
      dtype('float32')
    """
    chosen = policy_argument("autocast", "function", fn, policy)
    if fn is None:
        return functools.partial(autocast, policy=chosen)
    return callables.under_policy(fn, chosen, Origin.FUNCTION)


def full_precision(fn: Function) -> Function:
    """Returns `fn` running in fp32, whatever policy is around it.

    Half-precision inputs are upcast, matmuls use `precision=HIGHEST`, and floating outputs are
    fp32. If `fn` is a pytree, the result has the same leaves.

    Examples:
      >>> square = full_precision(lambda x: x @ x)
      >>> float(square(jnp.full(2, 300.0, jnp.float16)))
      180000.0
    """
    return callables.under_policy(fn, FLOAT32_POLICY, Origin.ISLAND)


@overload
def with_policy(module: M, policy: PolicyLike, *, rules: RulesLike | None = None) -> M: ...
@overload
def with_policy(*, policy: PolicyLike, rules: RulesLike | None = None) -> Callable[[M], M]: ...
def with_policy(
    module: object = None, policy: PolicyLike | None = None, *, rules: RulesLike | None = None
) -> object:
    """Returns a model that runs under a policy.

    The original is unchanged, and the variable tree is the same. An NNX result shares the
    original's Variables, except those whose dtype changes. Any earlier policy and rules are
    replaced. Without `module`, it is a class decorator.

    Args:
      module: a Linen, NNX or Equinox module or module class, or a transformed Haiku function.
      policy: anything that `get_policy` takes. Submodules inherit its compute and param dtypes.
      rules: maps a module class, or an `fnmatch` pattern for paths like `"encoder/block_3"`, to a
        policy. The first match wins. A rule that matches nothing is an error.

    Examples:
      >>> model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
      >>> model = with_policy(model, "mixed_float16", rules={"layers_2": "float32"})
      >>> print(policy_of(model))
      p=full,c=f16,o=full
    """
    chosen = policy_argument("with_policy", "module", module, policy)
    if module is None:
        return functools.partial(with_policy, policy=chosen, rules=rules)
    if type(module) is functools.partial and interface.owner_of(module.func):
        wrapped = with_policy(module.func, chosen, rules=rules)
        return functools.partial(wrapped, *module.args, **module.keywords)
    adapter = _owner_of(module, "with_policy")
    bridged = (cls for each in interface.adapters() if rules for cls in each.bridged_types(module))
    parsed = parse_rules(rules, (adapter.module_type, *bridged))
    return adapter.with_policy(module, GivenPolicy(chosen, parsed))


def policy_of(module: object) -> jmp.Policy | None:
    """Returns the policy that `with_policy` gave a module or class, or `None`.

    Inherited policies and rules do not count.

    Examples:
      >>> print(policy_of(with_policy(nn.Dense(2), "mixed_bfloat16")), policy_of(nn.Dense(2)))
      p=full,c=bf16,o=full None
    """
    given = _owner_of(module, "policy_of").given_policy(module)
    return given and given.policy


def _owner_of(module: object, name: str) -> interface.Adapter:
    """Returns a model's adapter, or raises a `TypeError` that names the function `name`."""
    if adapter := interface.owner_of(module):
        return adapter
    if interface.owner_of(held := getattr(module, "module", None)):
        # `module` may be a property without a setter, so name the attribute behind it.
        field = next((k for k, x in attributes(module).items() if x is held), "module")
        line = f"model.{field} = mpjax.with_policy(model.module, policy)"
        repair = f"This object holds one, as its `.module`. To give that a policy, write {line}"
    elif callable(module):
        repair = "For a function, use mpjax.autocast(fn, policy)."
    else:
        repair = "Pass the model itself, not its variables or its train state."
    kinds = ", or ".join(sorted({adapter.name for adapter in interface.adapters()}))
    raise TypeError(
        f"{name} takes {kinds or 'the model of a framework'}, not {type(module).__name__}. {repair}"
    )
