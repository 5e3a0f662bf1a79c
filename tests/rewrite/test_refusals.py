"""Careless passes, whose changes the editor leaves out. Each has a twin that it lets through."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import io_callback
from support.engine import BF16, W, X, outcomes
from support.helpers import assert_identical

import mpjax
from mpjax._src import pipeline
from mpjax._src.ir import equations, regions
from mpjax._src.passes import boundaries
from mpjax._src.rewrite import editor
from mpjax._src.rewrite.editor import Pass
from mpjax._src.util.dtypes import BFLOAT16

clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))
logged = jax.custom_jvp(lambda x: x)
logged.defjvp(lambda p, t: (io_callback(lambda: None, None) or p[0], t[0]))


def printed(x):
    jax.debug.callback(lambda: None)
    return x


IMMOVABLE = {
    "custom_vjp": clipped,
    "effect-in-a-rule": logged,
    "effect": jax.jit(printed),
    "rule-in-a-loop": lambda x: lax.map(clipped, x),
    "rule-around-jaxs-own": jax.custom_jvp(jax.nn.softplus),
}
IMMOVABLE["rule-around-jaxs-own"].defjvps(lambda tangent, *_: tangent)


@pytest.fixture
def reasons(monkeypatch):
    """Runs a pass first, on the outermost jaxpr alone, and returns its notes."""

    def run(careless, fn, policy=BF16):
        def only_outermost(graph, edit):
            if any(eqn.primitive.name == "cos" for eqn in graph.eqns):
                careless(graph, edit)

        converted = mpjax.autocast(lambda w, x: jnp.cos(fn(w, x)), policy)
        expected = converted(W, X[:4])
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "PASSES", (Pass("careless", only_outermost), *pipeline.PASSES))
            found = outcomes("careless", converted, W, X[:4])
            if None not in found:
                assert_identical(converted(W, X[:4]), expected)
        return found

    return run


def named(graph, name):
    return next(eqn for eqn in graph.eqns if eqn.primitive.name == name)


def before_cos(graph):
    return graph.producer(named(graph, "cos").invars[0])


def repeats(graph, edit):
    eqn = before_cos(graph)
    new = edit.replace(eqn)
    new.add(eqn.replace(outvars=list(map(new.like, eqn.outvars))), eqn)


def skips(graph, edit):
    eqn = before_cos(graph)
    edit.replace(eqn).convert(eqn.invars[0], eqn.outvars[0])


def absorbs(graph, edit):
    eqn, cos = before_cos(graph), named(graph, "cos")
    edit.replace(cos, absorbs=[eqn]).add(cos.replace(invars=eqn.invars[:1]))


def ignores(graph, edit):
    eqn, cos = before_cos(graph), named(graph, "cos")
    edit.replace(cos, ignores=cos.invars).add(cos.replace(invars=eqn.invars[:1]))


def recomputes(graph, edit):
    eqn = before_cos(graph)
    again = equations.checkpoint([eqn], equations.readers(graph.eqns, []))
    edit.note(eqn)
    edit.replace_all([again if each is eqn else each for each in graph.eqns])


@pytest.mark.parametrize("careless", [repeats, skips, absorbs, ignores, recomputes])
def test_rules_and_effects_stay_where_they_are(reasons, careless):
    assert reasons(careless, lambda _, x: jnp.tanh(x)) == [None]
    for name, step in IMMOVABLE.items():
        assert reasons(careless, lambda _, x, step=step: step(x)) == [editor.IMMOVABLE], name


def rounds(graph, edit):
    eqn = named(graph, "abs")
    new = edit.replace(eqn)
    new.add(eqn.replace(outvars=[exact := new.like(eqn.outvars[0])]))
    new.convert(new.copy(exact, BFLOAT16), eqn.outvars[0])


def rounds_in_place(graph, edit):
    eqn = named(graph, "abs")
    new = edit.replace(eqn)
    new.add(eqn.replace(outvars=[exact := new.like(eqn.outvars[0])]))
    new.emit(lax.reduce_precision_p, [exact], eqn.outvars[0], exponent_bits=8, mantissa_bits=7)


def rounds_while_reordering(graph, edit):
    eqn, eqns = named(graph, "abs"), list(graph.eqns)
    exact, half = (equations.retyped(eqn.outvars[0], dtype) for dtype in ("float32", BFLOAT16))
    casts = equations.conversion(eqn, exact, half), equations.conversion(eqn, half, eqn.outvars[0])
    eqns[eqns.index(eqn) : eqns.index(eqn) + 1] = eqn.replace(outvars=[exact]), *casts
    edit.note(eqn)
    edit.replace_all(eqns)


def test_a_value_is_rounded_only_if_all_its_readers_would(reasons):
    assert reasons(rounds, lambda w, x: abs(x) @ w) == [None]
    for careless in (rounds, rounds_in_place, rounds_while_reordering):
        found = reasons(careless, lambda w, x: (h := abs(x)) @ w + h)
        assert found == [editor.OTHER_READERS], careless


def test_a_rule_counts_as_a_reader(reasons):
    layer = jax.custom_vjp(lambda w, x: x @ w)
    layer.defvjp(lambda w, x: (x @ w, x), lambda x, _: (None, jnp.sin(x)))
    assert reasons(rounds, lambda w, x: layer(w, abs(x))) == [editor.OTHER_READERS]


def narrows_a_carry(graph, edit):
    loop = named(graph, "scan")
    boundaries.narrow(edit.replace(loop), {len(loop.invars) - 1: BFLOAT16}, {0: BFLOAT16})


def test_the_next_turn_counts_as_a_reader(reasons):
    def loop(cell):
        return lambda w, x: lax.scan(lambda h, _: (cell(h, w), None), x, length=2)[0] @ w

    assert reasons(narrows_a_carry, loop(lambda h, w: jnp.tanh(h @ w))) == [None]
    assert reasons(narrows_a_carry, loop(lambda h, w: h + h @ w)) == [editor.OTHER_READERS]


def keeps(graph, edit):
    edit.replace(eqn := before_cos(graph)).add(eqn)


@pytest.mark.parametrize("order", [(keeps, keeps), (keeps, absorbs), (absorbs, keeps)])
def test_an_equation_is_claimed_once(reasons, order):
    def both(graph, edit):
        for each in order:
            each(graph, edit)

    assert reasons(both, lambda _, x: jnp.tanh(x)) == [None, editor.CLAIMED]


def test_every_dropped_step_is_accounted_for(reasons):
    def forgets_a_step(graph, edit):
        cos = named(graph, "cos")
        edit.replace(cos).add(cos.replace(invars=before_cos(graph).invars))

    assert reasons(forgets_a_step, lambda _, x: jnp.tanh(x)) == [editor.UNACCOUNTED]
    assert reasons(absorbs, lambda _, x: x * 2) == [None]
    assert reasons(absorbs, lambda w, x: x * w[:4]) == [editor.UNACCOUNTED]


def test_a_change_that_leaves_a_value_unmade(reasons):
    def makes_nothing(graph, edit):
        edit.replace(before_cos(graph))

    def reads_a_later_value(graph, edit):
        eqn, cos = before_cos(graph), named(graph, "cos")
        edit.replace(eqn).emit(lax.max_p, [*eqn.invars, *cos.outvars], eqn.outvars[0])

    for careless in (makes_nothing, reads_a_later_value):
        assert reasons(careless, lambda _, x: jnp.tanh(x)) == [editor.UNMADE]


@pytest.mark.parametrize("careless", [keeps, absorbs, recomputes])
def test_a_minimal_part_is_left_alone(reasons, careless):
    part = mpjax.autocast(jnp.tanh, BF16 + ",passes=minimal")
    assert reasons(careless, lambda _, x: part(x)) == [regions.MINIMAL]
