"""Policies on the models of any framework."""

import functools
from collections.abc import Callable
from typing import TypeVar, overload

import jmp

from mpjax import _frameworks
from mpjax._policy import PolicyLike, policy_argument
from mpjax._rules import RulesLike

M = TypeVar("M")


@overload
def with_policy(module: M, policy: PolicyLike, *, rules: RulesLike | None = None) -> M: ...
@overload
def with_policy(*, policy: PolicyLike, rules: RulesLike | None = None) -> Callable[[M], M]: ...
def with_policy(
    module: object = None, policy: PolicyLike | None = None, *, rules: RulesLike | None = None
) -> object:
    """Returns a model that carries a policy.

    The original is unchanged, and the variable tree is the same. An NNX result shares the
    original's Variables, except those whose dtype changes. A policy and rules that the module
    already carries are replaced. Without `module` it is a class decorator.

    Args:
      module: a Linen, NNX or Equinox module or module class, or a transformed Haiku function.
      policy: anything that `get_policy` takes. Submodules inherit its compute and param dtypes.
      rules: maps a module class, or an `fnmatch` pattern for paths like `"encoder/block_3"`, to
        the policy for the modules it matches. The first match wins. A rule that matches nothing is
        an error.

    >>> model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
    >>> model = with_policy(model, "mixed_float16", rules={"layers_2": "float32"})
    >>> print(policy_of(model))
    p=full,c=f16,o=full
    """
    chosen = policy_argument("with_policy", "module", module, policy)
    if module is None:
        return functools.partial(with_policy, policy=chosen, rules=rules)
    if type(module) is functools.partial and _frameworks.owner_of(module.func):
        wrapped = with_policy(module.func, chosen, rules=rules)
        return functools.partial(wrapped, *module.args, **module.keywords)
    return _owner_of(module, "with_policy").with_policy(module, chosen, rules)


def policy_of(module: object) -> jmp.Policy | None:
    """Returns the policy that `with_policy` gave a module or class, or `None`.

    A submodule that only inherits a policy, or takes one from a rule, carries none.

    >>> print(policy_of(with_policy(nn.Dense(2), "mixed_bfloat16")), policy_of(nn.Dense(2)))
    p=full,c=bf16,o=full None
    """
    carried = _owner_of(module, "policy_of").carried_by(module)
    return carried and carried.policy


def _owner_of(module: object, name: str) -> _frameworks.Adapter:
    if adapter := _frameworks.owner_of(module):
        return adapter
    if _frameworks.owner_of(getattr(module, "module", None)):
        repair = "This object holds one: pass its `.module`."
    elif callable(module):
        repair = "For a function, use mpjax.autocast(fn, policy)."
    else:
        repair = "Pass the model itself, not its variables or its train state."
    kinds = ", or ".join(sorted({adapter.name for adapter in _frameworks.adapters()}))
    raise TypeError(
        f"{name} takes {kinds or 'the model of a framework'}, not {type(module).__name__}. {repair}"
    )
