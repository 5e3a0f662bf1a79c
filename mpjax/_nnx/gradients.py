"""Differentiating with respect to NNX objects."""

from collections.abc import Sequence

import jax
from flax import nnx

from mpjax._boundary import call
from mpjax._dtypes import PyTree, is_half
from mpjax._nnx import graph, loan
from mpjax._policy import FLOAT32_POLICY
from mpjax._rules import Path
from mpjax._trees import Args, Function, Kwargs


def value_and_grad(
    fn: Function, argnums: PyTree, args: Args, kwargs: Kwargs, *, widens: bool
) -> PyTree:
    def differentiate(args: Args, kwargs: Kwargs) -> object:
        names = list(kwargs)

        # NNX takes keyword arguments only if the signature says where they stand.
        def positional(*values: object) -> object:
            keywords = dict(zip(names, values[len(args) :], strict=True))
            loss, aux = fn(*values[: len(args)], **keywords)
            return loss, (aux, {path: ref[...] for path, ref in _refs(values).items()})

        values = (*args, *kwargs.values())
        transform = nnx.value_and_grad(positional, argnums=argnums, has_aux=True)
        (loss, (aux, written)), grads = transform(*values)
        # In graph mode NNX gives the function copies of the Refs, and drops what it writes there.
        for path, ref in _refs(values).items():
            if path in written:
                ref[...] = written[path]
        return (loss, aux), grads

    for variable in graph.variables(args).values():
        graph.require_supported(variable)
        if isinstance(variable, nnx.Param) and isinstance(variable.get_raw_value(), jax.Ref):
            raise TypeError(
                "mpjax cannot differentiate NNX parameters with ref=True. Convert the model first: "
                "nnx.with_vars(model, ref=False)."
            )
    if not (halves := widens and _half_parameters(args, argnums)):
        return differentiate(args, kwargs)
    is_asked = loan.asked_by_owners(default=True)
    lent = loan.ObjectLoan(
        FLOAT32_POLICY, lambda x, owners: id(x) in halves and is_asked(x, owners)
    )
    return call.with_loans(differentiate, (args, kwargs), [lent])


def _half_parameters(args: Args, argnums: PyTree) -> set[int]:
    """The ids of those that are differentiated. Frozen ones are left as they are."""
    found = set()
    for choice in argnums if isinstance(argnums, Sequence) else [argnums]:
        chosen = choice if isinstance(choice, nnx.DiffState) else nnx.DiffState(choice, nnx.Param)
        for path, variable in graph.variables(args[chosen.argnum :][:1]).items():
            is_parameter = isinstance(variable, nnx.Param) and is_half(variable.get_raw_value())
            if is_parameter and graph.is_selected(chosen.filter, path[1:], variable):
                found.add(id(variable))
    return found


def _refs(values: Args) -> dict[Path, jax.Ref]:
    return {
        path: ref
        for path, variable in graph.variables(values).items()
        if not isinstance(variable, nnx.Param)
        and isinstance(ref := variable.get_raw_value(), jax.Ref)
    }
