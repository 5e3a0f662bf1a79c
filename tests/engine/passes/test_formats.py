"""A format is one file and one entry. This one, int8, exists only to show that."""

import sys
import types

import jax
import jax.numpy as jnp
import pytest
from support.helpers import dense, lowered_matmuls, normal, relative_error

import mpjax
from mpjax import _policy
from mpjax._engine.primitives import formats
from mpjax._engine.primitives.formats.format import Format
from mpjax._engine.primitives.scaled import Encoding, power_of_two


class Integers(Encoding):
    def values(self, x, exponent):
        return jnp.round(jax.lax.stop_gradient(x) * power_of_two(-exponent)).astype(self.dtype)


class Int8(Format):
    label, tile = "int8", 1
    operands = cotangents = Integers(jnp.dtype(jnp.int8), 127.0)

    def gains(self, inputs, outputs):
        return outputs > 8

    def has_units(self, device):
        return True


@pytest.mark.slow
def test_another_format_trains_and_is_audited_and_stored(monkeypatch):
    monkeypatch.setitem(_policy.FORMATS, "int8", ())
    monkeypatch.setitem(
        sys.modules, f"{formats.__name__}.int8", types.SimpleNamespace(FORMAT=Int8())
    )

    def plain(weights, x):
        return (jnp.tanh(x @ weights[0]) @ weights[1]).var()

    args, policy = ([dense(0, 32, 48), dense(1, 48, 8)], normal(2, 16, 32)), "mixed_int8"
    converted = mpjax.autocast(plain, policy)
    assert sum(m.lhs == "i8" for m in lowered_matmuls(jax.grad(converted), *args)) == 2
    assert 0.004 < relative_error(jax.grad(converted)(*args), jax.grad(plain)(*args)) < 0.05
    report = mpjax.audit(converted, *args)
    assert "int8" in report.rows[0].dtype and report.underflows[0] > 0
    frozen = mpjax.for_inference(plain, *args, policy=policy)
    assert any(x.dtype == jnp.int8 for x in jax.tree.leaves(frozen))
