"""Every primitive of ours equals its plain definition under every pair of transformations.

A new primitive needs a case in `conformance/cases.py`, which also lists what each cannot do.
"""

import importlib
import itertools
import pkgutil
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive, jaxprs_in_params
from support.conformance import transformations
from support.conformance.cases import CASES
from support.conformance.evaluation import evaluate

import mpjax
from mpjax._src.compat import jax_dtypes

pytestmark = pytest.mark.cpu_only("it needs four devices, and tests rules that all back ends share")

PAIRS = list(itertools.product(transformations.ALL, repeat=2))
SPACINGS = 4  # of the case's dtype, allowed in each result
_expected = {}


def primitives_of(package):
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] == package]
    return {x for m in modules for x in vars(m).values() if isinstance(x, Primitive)}


def primitives_in(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn.primitive
        for inner in jaxprs_in_params(eqn.params):
            yield from primitives_in(inner)


def traced(program, fn):
    return jax.make_jaxpr(program.transform(fn))(*program.args)


def refusal(case, program):
    found = (error for labels, error in case.cannot.items() if re.search(labels, program.label))
    return next(found, None)


def check(name, program, run):
    case = CASES[name]
    if error := refusal(case, program):
        with pytest.raises(NotImplementedError, match=error):
            traced(program, case.ours)
        return
    if (key := (name, program.meaning)) not in _expected:
        try:
            _expected[key] = evaluate(traced(program, case.plain), program.args)
        except (NotImplementedError, TypeError):
            if case.jax_lacks_rules:
                return
            raise
    tolerance = SPACINGS * float(jnp.finfo(case.rounds_to).eps)
    results = zip(run(program, case.ours), _expected[key], strict=True)
    for n, (actual, expected) in enumerate(results):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
        assert error <= tolerance * size, f"result {n} is off by {error:.3g} in {size:.3g}"


def check_all(name, programs, run):
    for program in programs:
        try:
            check(name, program, run)
        except BaseException as error:
            error.add_note(f"in {program.label}")
            raise


def interpreted(program, fn):
    return evaluate(traced(program, fn), program.args)


def compiled(program, fn):
    return list(map(np.asarray, jax.jit(program.transform(fn))(*program.args)))


def test_every_primitive_occurs_in_a_case():
    for module in pkgutil.walk_packages(mpjax.__path__, "mpjax."):
        importlib.import_module(module.name)
    missing = primitives_of("mpjax") - primitives_of("jax")
    assert missing
    missing.remove(jax_dtypes._view_p)  # only lowerings use it, which nothing transforms
    for case in CASES.values():
        for name in ("jit", "grad", "jvp"):
            program = next(transformations.ALL[name](case.program, None))
            if not refusal(case, program):
                missing -= set(primitives_in(traced(program, case.ours)))
    assert not missing


@pytest.mark.parametrize(
    ("name", "outer", "inner"),
    [
        (name, outer, inner)
        for name, case in CASES.items()
        for outer, inner in PAIRS
        # What is not linear has no transpose in plain JAX either.
        if case.linear or "linear_transpose" not in (outer, inner) or inner in ("jvp", "grad")
    ],
)
@pytest.mark.sampled(29)
@pytest.mark.filterwarnings("ignore:This model has float16 values")
def test_a_pair_of_transformations(name, outer, inner):
    programs = list(transformations.pairs(CASES[name].program, outer, inner))
    assert programs
    check_all(name, programs, interpreted)


@pytest.mark.parametrize("name", ["matmul", "softmax", "attention with a bias"])
def test_what_is_not_linear_is_not_transposed(name):
    case = CASES[name]
    with pytest.raises(NotImplementedError, match="not linear"):
        jax.linear_transpose(case.program.transform(case.ours), *case.args)(
            case.program.directions(case.program.shapes)
        )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("outer", "inner"), [("grad", "shard_map"), ("vmap", "jvp")])
@pytest.mark.sampled(9)
def test_compiled(name, outer, inner):
    *_, last = transformations.pairs(CASES[name].program, outer, inner)
    check_all(name, [last], compiled)
