"""The private names of Flax that we match. Were one to change, the match would only turn false."""

import flax.linen as nn
import jax
import pytest
from flax import nnx
from flax.nnx import pytreelib

from mpjax._src.compat import linen_internals, nnx_internals


class Marked(nn.Module):
    def plain(self):
        pass

    @nn.compact
    def compact(self):
        pass

    @nn.nowrap
    def unwrapped(self):
        pass

    @nn.compact_name_scope
    def scoped(self):
        pass

    @nn.remat
    def lifted(self):
        pass

    @nn.jit
    def jitted(self):
        pass


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        (linen_internals.is_compact, {"compact"}),
        (linen_internals.escapes_interceptors, {"unwrapped", "lifted", "jitted"}),
        (linen_internals.is_jitted, {"jitted"}),
    ],
)
def test_the_marks_on_linen_methods(predicate, expected):
    names = "plain", "compact", "unwrapped", "scoped", "lifted", "jitted"
    assert {name for name in names if predicate(getattr(Marked, name))} == expected


def test_the_methods_that_we_replace_or_intercept():
    layers = nn.WeightNorm, nn.SpectralNorm
    assert all(map(hasattr, layers, linen_internals.WEIGHT_NORMALISERS))
    assert hasattr(nn.Module, "_call_wrapped_method") and hasattr(nnx.bridge.Module, "_setattr")
    assert "_initialize" in nnx.bridge.Module.apply.__code__.co_varnames


def test_the_attributes_that_linen_keeps_on_a_module():
    bound = Marked().bind({})
    assert all(hasattr(bound, name) for name in linen_internals.LINKS)
    assert {"scope", "_state", "_id", "_parent_ref"} <= vars(bound).keys()


def test_the_attributes_that_nnx_keeps_on_a_module():
    module = nnx.Module()
    assert vars(module) and not any(map(nnx_internals.is_users_attribute, vars(module)))
    kept = nnx_internals.attributes_of(module).values()
    assert not any(isinstance(value, pytreelib.PytreeState) for value in kept)
    nnx_internals.set_label(module, "label")
    assert nnx_internals.label_of(nnx.clone(module)) == "label"
    assert not jax.tree.leaves(module) and "label" not in repr(module)


def test_leaf_layers_make_no_submodules():
    assert {nn.Dense, nn.Conv, nn.LayerNorm, nn.Dropout, nn.PReLU} <= linen_internals.LEAF_LAYERS
    assert nn.MultiHeadAttention not in linen_internals.LEAF_LAYERS
