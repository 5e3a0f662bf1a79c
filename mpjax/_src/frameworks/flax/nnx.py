"""The adapter for Flax NNX, and how `mpjax.grad` differentiates and guards NNX objects."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence

import jax
import jax.numpy as jnp
import jmp
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT

from mpjax._src.call import tracing
from mpjax._src.call.callables import WrappedPytree
from mpjax._src.compat import nnx_internals
from mpjax._src.frameworks.flax import bridges, float8, nnx_modules, nnx_state
from mpjax._src.frameworks.interface import Adapter, CallState, Guard, Variable
from mpjax._src.optim import good_steps
from mpjax._src.policy import FLOAT32_POLICY
from mpjax._src.rules import Path
from mpjax._src.util.dtypes import PyTree, is_half
from mpjax._src.util.objects import Contents
from mpjax._src.util.trees import Args, Function, Kwargs, find_nodes

# The Variables that are restored after a step with bad gradients. Params are included because
# `nnx.SpectralNorm` and `nnx.WeightNorm` write to them. Random streams must advance, or the next
# step would draw the same numbers; other Variables may be logs.
_GUARDED = (nnx.BatchStat, nnx.Param)

# Otherwise a module would refuse `full_precision(layer)` as an attribute, since it holds arrays.
nnx.register_data_type(WrappedPytree)


class NNXAdapter(Adapter):
    name = "a Flax Linen or NNX module"
    module_type = nnx.Module
    stateful_types = nnx_internals.STATEFUL_TYPES
    with_policy = staticmethod(nnx_modules.with_policy)
    with_paths = staticmethod(nnx_modules.with_paths)
    subclass = staticmethod(nnx_modules.subclass)
    new_variable = staticmethod(nnx.Variable)
    bridged_types = staticmethod(bridges.bridged_types)

    def variables(self, node: object) -> Iterable[Variable] | None:
        if not nnx_internals.is_nnx_object(node):
            return None
        found = list(nnx_state.walk(node))
        # These layers write the normalised kernel back in each call, which changes nothing.
        norms = (x for _, x in found if isinstance(x, nnx.WeightNorm | nnx.SpectralNorm))
        layers = [norm.layer_instance for norm in norms]
        normalised = set(map(id, nnx_state.variables(layers, nnx.Param).values()))
        return [
            Variable(path, x.get_raw_value(), isinstance(x, nnx.Param), id(x) not in normalised)
            for path, x in found
            if isinstance(x, nnx.Variable)
        ]

    def contents(self, value: object, *, users_only: bool) -> Contents:
        held = super().contents(value, users_only=users_only and isinstance(value, nnx.Variable))
        is_users = nnx_internals.is_users_attribute
        return {key: item for key, item in held.items() if not users_only or is_users(key[1])}

    def copier(self, fn: Callable[[PyTree], object]) -> Callable[[object], object]:
        def mapped(variable: nnx.Variable[PyTree]) -> object:
            return nnx_internals.copy_variable(variable, jax.tree.map(fn, variable.get_raw_value()))

        return nnx_state.Copier(mapped, leaf=fn)

    def call_state(self, inputs: Args, policy: jmp.Policy | None, *, is_traced: bool) -> CallState:
        return nnx_state.GraphState(policy)

    def value_and_grad(
        self, fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, upcasts: bool
    ) -> PyTree | None:
        if not find_nodes(self.stateful_types, (args, kwargs)):
            return None
        for variable in nnx_state.variables(args).values():
            nnx_state.require_supported(variable)
            if isinstance(variable, nnx.Param) and isinstance(variable.get_raw_value(), jax.Ref):
                raise TypeError(
                    "mpjax cannot differentiate NNX parameters with ref=True. Convert the model "
                    "first: nnx.with_vars(model, ref=False)."
                )
        differentiate = functools.partial(_value_and_grad, fn, argnums)
        if not (halves := upcasts and _half_parameters(args, argnums)):
            return differentiate(args, kwargs)
        state = nnx_state.GraphState(
            FLOAT32_POLICY, lambda x, owners: id(x) in halves and nnx_state.upcasts(owners, True)
        )
        return tracing.call_with_states(differentiate, (args, kwargs), [state])

    def guard(self, state: object, primals: Args, inputs: PyTree) -> Guard | None:
        if not (objects := find_nodes(self.stateful_types, inputs)):
            return None
        fp8 = _float8_state(primals)
        # By path, since a call may replace a Variable as well as write to it.
        before = {k: nnx_state.read(x) for k, x in nnx_state.variables(objects, _GUARDED).items()}

        def guard(grads: PyTree, judge: Callable[[PyTree], jax.Array]) -> object:
            changed = [
                (variable, before[path])
                for path, variable in nnx_state.variables(objects, _GUARDED).items()
                if path in before and _was_written(nnx_state.read(variable), before[path])
            ]
            if not (changed or fp8.old):
                return grads
            is_good = judge(_for_optimizer(fp8.true_gradients(grads), state))
            select = functools.partial(good_steps.select, is_good)
            for variable, old in changed:
                nnx_state.write(variable, jax.tree.map(select, nnx_state.read(variable), old))
            return fp8.old_unless(is_good, grads)

        return guard


ADAPTER = NNXAdapter()


def _value_and_grad(fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs) -> object:
    # NNX accepts keyword arguments only if it can resolve them to positions, so pass all by
    # position.
    def positional(*values: object) -> object:
        loss, aux = fn(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        return loss, (aux, {path: ref[...] for path, ref in _refs(values).items()})

    values = (*args, *kwargs.values())
    transform = nnx.value_and_grad(positional, argnums=argnums, has_aux=True)
    (loss, (aux, written)), grads = transform(*values)
    # In graph mode NNX gives the function copies of the Refs, and drops what it writes there.
    for path, ref in _refs(values).items():
        if path in written:
            ref[...] = written[path]
    return (loss, aux), grads


def _refs(values: Args) -> dict[Path, jax.Ref]:
    """The Refs in which Variables other than parameters keep their values."""
    state = ((k, x) for k, x in nnx_state.variables(values).items() if not isinstance(x, nnx.Param))
    return {path: ref for path, x in state if isinstance(ref := x.get_raw_value(), jax.Ref)}


def _half_parameters(args: Args, argnums: PyTree) -> set[int]:
    """Returns the ids of the half Params that are differentiated, leaving out frozen ones."""
    found = set()
    for choice in argnums if isinstance(argnums, Sequence) else [argnums]:
        chosen = choice if isinstance(choice, nnx.DiffState) else nnx.DiffState(choice, nnx.Param)
        for path, variable in nnx_state.variables(args[chosen.argnum :][:1], nnx.Param).items():
            if is_half(variable.get_raw_value()) and _is_selected(chosen.filter, path, variable):
                found.add(id(variable))
    return found


def _is_selected(wanted: nnx.filterlib.Filter, path: Path, leaf: object) -> bool:
    """Whether a filter takes a Variable. The path begins with the position of its argument."""
    parts = tuple(int(part) if part.isdecimal() else part for part in path[1:])
    return isinstance(leaf, nnx.Variable) and nnx.filterlib.to_predicate(wanted)(parts, leaf)


def _float8_state(primals: Args) -> float8.Float8State:
    marked: object = ()
    # The type exists only once a bridge has met the fp8 collection.
    with contextlib.suppress(ValueError):
        marked = nnx.variable_type_from_name(OVERWRITE_WITH_GRADIENT)
    leaves = (each for each in nnx_state.walk(primals) if not isinstance(each[1], nnx.Pytree))
    return float8.Float8State(leaves, nnx.Variable, marked)


def _was_written(new: PyTree, old: PyTree) -> bool:
    """Whether a value has changed but kept its shapes, so that the old one can be selected."""
    if len({jax.tree.structure(new), jax.tree.structure(old)}) > 1:
        return False
    pairs = list(zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True))
    return all(jnp.shape(a) == jnp.shape(b) for a, b in pairs) and any(a is not b for a, b in pairs)


def _for_optimizer(grads: list[tuple[Path, PyTree]], state: object) -> list[PyTree]:
    """The gradients by which `with_loss_scaling` will decide whether to skip the step."""
    wrt = state.wrt if isinstance(state, nnx.Optimizer) else nnx.Nothing()
    wanted = [x for path, x in grads if _is_selected(wrt, path, x)]
    return wanted or [x for _, x in grads]
