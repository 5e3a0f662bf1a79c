"""Policies on modules, Linen and NNX alike."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import flax.linen as nn
import jmp
from flax import nnx

from mpjax import _bridges, _subclasses
from mpjax._linen import position as linen_position
from mpjax._linen import wrap as linen_wrap
from mpjax._nnx import assignment as nnx_plan
from mpjax._nnx import wrap as nnx_wrap
from mpjax._policy import PolicyLike, get_policy, looks_like_policy
from mpjax._rules import Carried, RulesLike, parse_rules

M = TypeVar("M")


@overload
def with_policy(module: M, policy: PolicyLike, *, rules: RulesLike | None = None) -> M: ...
@overload
def with_policy(*, policy: PolicyLike, rules: RulesLike | None = None) -> Callable[[M], M]: ...
def with_policy(module: Any = None, policy: Any = None, *, rules: RulesLike | None = None) -> Any:
    """Returns a Linen or NNX module, or module class, that carries a policy.

    The original is unchanged, and the variable tree is the same. An NNX result shares the
    original's Variables, except those whose dtype changes. A policy and rules that the module
    already carries are replaced. Without `module` it is a class decorator.

    Args:
      module: a module or module class.
      policy: anything that `get_policy` takes. Submodules inherit its compute and param dtypes.
      rules: maps a module class, or an `fnmatch` pattern for paths like `"encoder/block_3"`, to
        the policy for the modules it matches. The first match wins. A rule that matches nothing is
        an error.

    >>> model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
    >>> model = with_policy(model, "mixed_float16", rules={"layers_2": "float32"})
    >>> print(policy_of(model))
    p=full,c=f16,o=full
    """
    if looks_like_policy(module) or policy is None:
        problem = "takes the module first" if looks_like_policy(module) else "needs a policy"
        raise TypeError(
            f"with_policy {problem}: write with_policy(model, 'mixed_bfloat16'), or decorate a "
            "class with @with_policy(policy='mixed_bfloat16')."
        )
    chosen = get_policy(policy)
    if module is None:
        return functools.partial(with_policy, policy=chosen, rules=rules)
    if type(module) is functools.partial and _family(module.func):
        wrapped = with_policy(module.func, chosen, rules=rules)
        return functools.partial(wrapped, *module.args, **module.keywords)
    family = _require_family(module, "with_policy")
    families: tuple[type, ...] = (family,)
    if rules and _bridges.is_bridged(module):
        families += (nn.Module, nnx.Module)
    parsed = tuple(
        (selector if isinstance(selector, str) else _subclasses.original(selector), rule)
        for selector, rule in parse_rules(rules, families)
    )
    adapter = linen_wrap if family is nn.Module else nnx_wrap
    return adapter.with_policy(module, Carried(chosen, parsed))


def policy_of(module: Any) -> jmp.Policy | None:
    """Returns the policy that `with_policy` gave a module or class, or `None`.

    A submodule that only inherits a policy, or takes one from a rule, carries none.

    >>> print(policy_of(with_policy(nn.Dense(2), "mixed_bfloat16")), policy_of(nn.Dense(2)))
    p=full,c=bf16,o=full None
    """
    is_linen = _require_family(module, "policy_of") is nn.Module
    carried = (linen_position if is_linen else nnx_plan).carried_by(module)
    return carried and carried.policy


def _family(module: Any) -> type | None:
    cls = module if isinstance(module, type) else type(module)
    return next((base for base in (nn.Module, nnx.Module) if issubclass(cls, base)), None)


def _require_family(module: Any, name: str) -> type:
    if family := _family(module):
        return family
    if isinstance(getattr(module, "module", None), nn.Module):
        repair = "This object holds one: pass its `.module`."
    elif callable(module):
        repair = "For a function, use mpjax.autocast(fn, policy)."
    else:
        repair = "Pass the model itself, not its variables or its train state."
    raise TypeError(
        f"{name} takes a Flax Linen or NNX module or module class, not {type(module).__name__}. "
        f"{repair}"
    )
