"""Masks that are inputs of the step: cuDNN's mode is chosen from their values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from support import cudnn_stand_in
from support.attention_forms import attend
from support.helpers import normal, relative_error

import mpjax
from mpjax._src.attention import kernel_mask, kernels, primitives
from mpjax._src.compat import jax_cudnn

pytestmark = pytest.mark.cpu_only("the CPU stands in for a GPU")

fused = mpjax.autocast(policy="mixed_bfloat16,attention=fused")
QKV = [normal(seed, 2, 8, 2, 16) for seed in range(3)]
POSITION, TRI = np.arange(8), np.tri(8, dtype=bool)
RIGHT, LEFT = (POSITION < [[[8]], [[5]]]), (POSITION >= [[[0]], [[3]]])
IDS = POSITION // [[3], [5]]


def changed(mask, *index):
    mask = np.broadcast_to(mask, (2, 8, 8)).copy()
    mask[index] = ~mask[index]
    return mask


# Each with the mode of the forward pass.
MASKS = {
    "causal": (TRI, "causal lengths"),
    "padded on the right": (TRI & RIGHT, "causal lengths"),
    "padded on the left": (TRI & LEFT, "causal bias"),
    "packed": (TRI & (IDS[:, :, None] == IDS[:, None]), "causal bias"),
    "one key less": (changed(TRI, 1, 6, 2), "causal bias"),
    "padding that one row sees": (changed(TRI & RIGHT, 1, 7, 5), "causal bias"),
    "a row with no key": (changed(TRI, 1, 0, 0), "causal bias"),
    "an example with no key": (TRI & (POSITION < [[[8]], [[0]]]), "causal bias"),
    "one key more": (changed(TRI, 1, 6, 7), "bias"),
    "a prefix": (TRI | (POSITION < 3), "bias"),
    "only padded": (RIGHT, "bias"),
}
# Each with how a boolean mask becomes the input, and how the model applies that.
SPELLINGS = {
    "where": (lambda kept: kept, lambda s, mask: jnp.where(mask, s, -1e9)),
    "added": (lambda kept: np.where(kept, 0, np.float32(-1e9)), lambda s, mask: s + mask),
    "made a bias": (lambda kept: kept, lambda s, mask: s + jnp.where(mask, 0, -1e9)),
    "made a mild bias": (lambda kept: kept, lambda s, mask: s + jnp.where(mask, 0, -1e4)),
}


@pytest.fixture
def modes(monkeypatch):
    """Lists the mode of each call of the kernel that really runs."""
    found = []

    def watched(kernel):
        def run(options, flag, *arrays):
            parts = options.is_causal, arrays[3] is not None, arrays[4] is not None
            mode = " ".join(np.compress(parts, ["causal", "bias", "lengths"]))
            jax.debug.callback(lambda _: found.append(mode), arrays[0])
            return kernel(options, flag, *arrays)

        return run

    for name in ("forward", "backward"):
        monkeypatch.setattr(jax_cudnn, name, watched(getattr(cudnn_stand_in, name)))
    monkeypatch.setattr(kernel_mask, "MIN_KEYS_TO_BRANCH", 8)
    # A lowering rule may have no effects, so these tests run the rules as functions.
    monkeypatch.setattr(primitives, "_kernel_for", lambda *_: kernels.KERNELS["cuda"])
    one = primitives.Devices(1, None, None, False)
    for primitive, rule in (primitives.attention_p, "_forward"), (primitives._vjp_p, "_backward"):
        impl = lambda *a, rule=rule, **k: getattr(primitives, rule)("cuda", one, *a, **k)  # noqa: E731
        monkeypatch.setattr(primitive, "impl", impl)
    return found


def assert_follows_float32(fn, *args, rows=1.0):
    def both(fn):
        out, pullback = jax.vjp(lambda *qkv: fn(*qkv, *args), *QKV)
        return out, *pullback(rows * normal(4, *out.shape))

    with jax.disable_jit():
        assert max(map(relative_error, both(fused(fn)), both(fn))) < 0.02


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.sampled(5)
def test_the_fastest_mode_that_fits_runs(spelling, name, modes):
    (kept, mode), (encode, apply) = MASKS[name], SPELLINGS[spelling]
    kept = np.broadcast_to(kept, (2, 8, 8))[:, None]
    mask = lax.optimization_barrier(jnp.asarray(encode(kept)))

    def fn(q, k, v):
        return attend(lambda s: apply(s, lax.optimization_barrier(mask)))(q, k, v)

    assert_follows_float32(fn)
    if spelling == "where" or kept.any(-1).all():  # otherwise some rows attend to all keys
        assert modes == [mode, mode]


@pytest.mark.parametrize(("is_token", "mode"), [(RIGHT, "lengths"), (LEFT, "bias")])
def test_padding_at_the_end_becomes_lengths(is_token, mode, modes):
    assert_follows_float32(attend(lambda s: jnp.where(is_token[:, None], s, -1e9)))
    assert modes == [mode, mode]


@pytest.mark.parametrize(("offset", "mode"), [(0, "causal lengths"), (-1, "causal bias")])
def test_a_bias_is_dropped_only_if_it_does_nothing_but_mask(offset, mode, modes):
    bias = np.where(TRI, 0, np.float32(-1e9)) + np.float32(offset) * (POSITION == 2)
    assert_follows_float32(attend(lambda s: s + lax.optimization_barrier(bias)))
    assert modes == [mode, mode]


def test_rows_that_the_loss_ignores_cost_the_backward_pass_nothing(modes):
    bias = np.where(TRI & LEFT, 0, np.float32(-1e9))[:, None]
    fn = attend(lambda s: s + lax.optimization_barrier(bias))
    assert_follows_float32(fn, rows=LEFT[:, 0, :, None, None])
    assert modes == ["bias", "causal bias"]


def test_a_trained_bias_that_is_still_zero_gets_its_gradient(modes):
    def gradient(fn):
        return jax.grad(lambda bias: jnp.sin(fn(bias)).sum())(jnp.zeros((2, 8, 8)))

    def fn(bias):
        return attend(lambda s: jnp.where((TRI & RIGHT)[:, None], s + bias, -1e9))(*QKV)

    with jax.disable_jit():
        assert relative_error(gradient(fused(fn)), gradient(fn)) < 0.02
    assert modes == ["causal lengths", "causal bias"]


@pytest.mark.parametrize("same", [True, False])
def test_only_ids_that_are_compared_with_themselves_leave_no_row_empty(same, modes):
    def fn(q, k, v, ids):
        # With as many examples as tokens, the keys' ids could be the queries' transposed.
        kept = ids[:, :, None] == (ids if same else ids.T)[:, None]
        q, k, v = (jnp.tile(x, (4, 1, 1, 1)) for x in (q, k, v))
        return attend(lambda s: jnp.where(kept[:, None], s, -1e9))(q, k, v)

    ids = jnp.asarray(np.random.RandomState(0).randint(5, size=(8, 8)))
    assert_follows_float32(fn, ids)
    assert ("'empty'" in str(jax.make_jaxpr(fused(fn))(*QKV, ids))) != same


def test_a_mask_is_tested_once_for_all_layers():
    def model(weights, x, mask):
        @jax.checkpoint
        def layer(x, w):
            return attend(lambda s: jnp.where(mask, s, -1e9))(x @ w, x, x), None

        return lax.scan(layer, x, weights)[0].sum()

    def reductions(jaxpr, in_loop=False):
        for eqn in jaxpr.eqns:
            if eqn.primitive.name.startswith("reduce") and eqn.invars[0].aval.size >= 512**2:
                yield in_loop
            for inner in jaxprs_in_params(eqn.params):
                yield from reductions(inner, in_loop or eqn.primitive.name == "scan")

    shapes = ((3, 16, 16), float), ((1, 512, 2, 16), float), ((1, 1, 512, 512), bool)
    traced = jax.make_jaxpr(jax.grad(fused(model)))(*(jax.ShapeDtypeStruct(*x) for x in shapes))
    assert set(reductions(traced.jaxpr)) == {False}
