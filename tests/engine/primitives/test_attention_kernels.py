"""The kernels behind `attention=fused`, and their partitioning."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from support.attention_forms import FUSED, attend, tri
from support.engine import gradients
from support.helpers import make_mesh, normal, relative_error

import mpjax
from mpjax._compat import jax_internals
from mpjax._engine import devices
from mpjax._engine.primitives.attention import kernels, rules, unfused

POLICY = "mixed_bfloat16,attention=fused"
fused = mpjax.autocast(policy=POLICY)

STANDS_IN = pytest.mark.cpu_only("the CPU stands in for a device")


def operands(batch, length, heads=4, size=16):
    return [normal(seed, batch, length, heads, size) for seed in range(3)]


def with_bias(shape):
    return lambda q, k, v, b: attend(lambda s: s + b)(q, k, v), [normal(4, *shape)]


def assert_follows_float32(fn, *args):
    # Compiled programs do not know which kernel stands in.
    jax.clear_caches()
    (grads, out), (expected_grads, expected) = gradients(fused(fn), *args), gradients(fn, *args)
    assert max(map(relative_error, (out, *grads), (expected, *expected_grads))) < 0.02


def standing_in(monkeypatch, kernel):
    """Makes the CPU run a kernel, and returns the list of its uses."""
    uses = []
    monkeypatch.setattr(rules, "_kernel_for", lambda *_: uses.append(kernel) or kernel)
    return uses


@pytest.mark.parametrize(
    ("name", "key_blocks"), [("Linen", 8), ("grouped", 0), ("window", 0), ("left padding", 8)]
)
@STANDS_IN
@pytest.mark.sampled(3)
def test_splash_attention_in_interpret_mode(name, key_blocks, monkeypatch):
    splash = kernels.KERNELS["tpu"]
    interpreted = splash._replace(function=functools.partial(splash.function, interpret=True))
    uses = standing_in(monkeypatch, interpreted)
    monkeypatch.setattr(kernels, "_MOST_KEY_BLOCKS", key_blocks)
    assert_follows_float32(FUSED[name][0], *operands(2, 128))
    assert len(uses) >= 2  # forward and backward


def like_cudnn(
    query,
    key,
    value,
    *,
    implementation,
    bias=None,
    mask=None,
    key_value_seq_lengths=None,
    **options,
):
    """JAX's XLA attention, with the residuals and the limits of its cuDNN one."""
    assert implementation == "cudnn" and query.shape[1] % 2 == key.shape[1] % 2 == 0
    for each in (bias, mask):
        assert each is None or each.shape[2:] == (query.shape[1], key.shape[1])

    def run(*arrays):
        *floats, mask, lengths = arrays
        wide = (x if x is None else x.astype(jnp.float32) for x in floats)
        return ATTENTION(
            *wide, mask, key_value_seq_lengths=lengths, **options, return_residual=True
        )

    @jax.custom_vjp
    def kernel(*arrays):
        return run(*arrays)[0].astype(query.dtype)

    def forward(*arrays):
        out, logsumexp = run(*arrays)
        return (out := out.astype(query.dtype)), (arrays, logsumexp.mT, out)

    def backward(residuals, cotangent):
        arrays, logsumexp, out = residuals
        (again, expected), pullback = jax.vjp(run, *arrays)
        # The last row may be padding. A wrong residual must show in the gradients.
        error = abs(logsumexp - expected.mT)[..., :-1].max() + abs(out - again)[:, :-1].max()
        cotangent = jnp.where(error < 0.05, cotangent, jnp.nan).astype(jnp.float32)
        return pullback((cotangent, jnp.zeros_like(expected)))

    kernel.defvjp(forward, backward)
    return kernel(query, key, value, bias, mask, key_value_seq_lengths)


ATTENTION = jax.nn.dot_product_attention
FOR_CUDNN = {
    **{name: (FUSED[name][0], []) for name in ("Linen", "grouped", "padding", "bias and mask")},
    "trained bias": with_bias((4, 1, 1)),
    "left padding": (FUSED["left padding"][0], []),
}


@pytest.mark.parametrize("length", [6, 7])
@pytest.mark.parametrize("name", FOR_CUDNN)
@STANDS_IN
@pytest.mark.sampled(3)
def test_what_is_sent_to_cudnn(name, length, monkeypatch):
    fn, extra = with_bias((length, length)) if name == "trained bias" else FOR_CUDNN[name]
    uses = standing_in(monkeypatch, kernels.KERNELS["cuda"])
    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    assert_follows_float32(fn, *operands(2, length), *extra)
    assert len(uses) >= 2  # forward and backward


@STANDS_IN
def test_cudnn_transposes_the_values(monkeypatch):
    def transposed(fn, q, k, v):
        return jax.linear_transpose(functools.partial(fn, q, k), v)(v)[0]

    uses = standing_in(monkeypatch, kernels.KERNELS["cuda"])
    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    fn, args = FUSED["left padding"][0], operands(2, 7)
    actual, expected = (jax.jit(functools.partial(transposed, f))(*args) for f in (fused(fn), fn))
    assert relative_error(actual, expected) < 0.02 and uses


@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
@STANDS_IN
@pytest.mark.sampled(2)
def test_only_some_devices_have_rows_that_are_masked_whole(axis_type, monkeypatch):
    def padded(q, k, v, offsets):
        return attend(lambda s: s + offsets)(q, k, v)

    uses = standing_in(monkeypatch, kernels.KERNELS["cuda"])
    monkeypatch.setattr(jax.nn, "dot_product_attention", like_cudnn)
    kept = jnp.tri(6, dtype=bool) & (jnp.arange(6) >= jnp.array([0, 0, 3, 0]).reshape(4, 1, 1, 1))
    args = *operands(4, 6), jnp.where(kept, 0, -1e9)
    expected = jax.jit(jax.grad(lambda *a: jnp.sin(padded(*a)).sum(), (0, 1, 2)))(*args)
    with jax.set_mesh(make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, axis_type),))):
        run = jax.jit(jax.grad(lambda *a: jnp.sin(fused(padded)(*a)).sum(), (0, 1, 2)))
        actual = jax.device_get(run(*jax.device_put(args, P("data"))))
    assert max(map(relative_error, actual, expected)) < 0.02 and uses


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="it needs a GPU or a TPU")
@pytest.mark.parametrize("length", [256, 197])
@pytest.mark.parametrize(
    "name", ["Linen", "grouped", "tril", "random", "padding", "left padding", "bias", "trained"]
)
def test_the_real_kernel(name, length):
    fn, extra = with_bias((4, length, length)) if name == "trained" else (FUSED[name][0], [])
    args = *operands(2, length, size=64), *extra
    if jax.default_backend() == "tpu" and (length % 128 or name in ("bias", "trained")):
        pytest.skip("splash attention does not take it")
    device = devices.default_device()
    if device.platform == "rocm" or (device.platform == "cuda" and device.compute_capability < 8):
        pytest.skip("this GPU has no kernel")
    assert re.search("fmha|tpu_custom_call", jax.jit(fused(fn)).lower(*args).compile().as_text())
    assert_follows_float32(fn, *args)


DEVICES = {
    ("cuda", "Tesla V100-SXM2-16GB"): "Ampere",
    ("cuda", "Tesla T4"): "Ampere",
    ("rocm", "AMD Instinct MI300X"): "rocm devices have no kernel",
    ("tpu", "TPU v5 lite"): "multiples of 128",
    ("cuda", "NVIDIA A100-SXM4-40GB"): None,
}


@pytest.mark.parametrize(("platform", "kind"), DEVICES)
@STANDS_IN
def test_devices_that_it_does_not_take(platform, kind, monkeypatch):
    monkeypatch.setattr(devices, "default_device", lambda: devices.Device(platform, kind))
    monkeypatch.setattr(jax_internals, "has_cudnn", lambda: True)
    ((_, reason),) = mpjax.audit(fused(attend()), *operands(2, 8)).attention
    assert reason is None if DEVICES[platform, kind] is None else DEVICES[platform, kind] in reason


@pytest.mark.parametrize("around", [lambda fn: fn, jax.checkpoint])
@pytest.mark.filterwarnings("ignore:mpjax found attention")
@STANDS_IN
def test_audit_knows_no_more_of_a_mask_than_the_call_does(around, monkeypatch):
    monkeypatch.setattr(devices, "default_device", lambda: devices.Device("tpu", "TPU v5 lite"))
    model = fused(around(lambda mask, *qkv: attend(lambda s: s + mask)(*qkv)))

    def step(*qkv):
        return model(jnp.where(jnp.tri(128, dtype=bool), 0, -1e9), *qkv)

    shapes = jax.eval_shape(lambda: operands(2, 128))
    for fn, has_kernel in (step, False), (mpjax.autocast(step, "mixed_bfloat16"), True):
        lowered = jax.jit(fn).trace(*shapes).lower(lowering_platforms=("tpu",))
        assert ("tpu_custom_call" in lowered.as_text()) == has_kernel
        ((_, reason),) = mpjax.audit(fn, *shapes).attention
        assert reason == (None if has_kernel else "splash attention takes no bias")


@STANDS_IN
def test_a_program_lowered_for_another_device_runs_unfused_there():
    traced = jax.jit(fused(FUSED["bias"][0])).trace(*operands(2, 128))
    assert "tpu_custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    traced = jax.jit(fused(FUSED["tril"][0])).trace(*operands(2, 128))
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("setting", [jax.enable_x64, lambda: jax.default_matmul_precision("high")])
@STANDS_IN
def test_settings_that_a_kernel_cannot_take_do_not_reach_it(setting):
    def kernel_text():
        traced = jax.jit(fused(lambda *a: FUSED["tril"][0](*a))).trace(*operands(2, 128))
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
        return len(re.search(r"tpu_custom_call.*", text)[0])

    usual = kernel_text()
    with setting():
        assert abs(kernel_text() - usual) < 20


@STANDS_IN
def test_an_export_for_cuda_is_unfused(monkeypatch):
    monkeypatch.setattr(jax_internals, "has_cudnn", lambda: True)
    exported = jax.export.export(jax.jit(fused(attend())), platforms=["cuda"])(*operands(2, 8))
    assert "dot_general" in exported.mlir_module()


def biased(q, k, v, bias):
    return attend(lambda s: jnp.where(tri(s), s + bias, -1e9))(q, k, v)


def step(fn):
    return jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2, 3))


ARGS = *operands(4, 12), normal(4, 1, 4, 12, 12)


@pytest.fixture(params=["cuda", "cpu"])
def partitioned(request, monkeypatch):
    """The CPU runs the unfused form, divided among devices as a kernel is, or by XLA."""
    kernel = kernels.KERNELS.get(request.param)
    monkeypatch.setattr(
        kernels, "forward", lambda _, attention, __, *a: unfused.forward(attention, *a)
    )
    monkeypatch.setattr(kernels, "backward", lambda _, *args: unfused.backward(*args))
    uses = standing_in(monkeypatch, kernel)
    jax.clear_caches()
    yield
    assert uses


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize(
    "spec", [P(("data", "model")), P("data", None, "model"), P(None, "data")], ids=str
)
@STANDS_IN
@pytest.mark.sampled(7)
def test_examples_and_heads_stay_on_their_devices(spec, axis_type, partitioned):
    mesh = make_mesh((2, 2), ("data", "model"), (getattr(jax.sharding.AxisType, axis_type),) * 2)
    by_position = spec[0] is None
    specs = spec, *[P() if by_position else spec] * 2, P()
    with jax.set_mesh(mesh):
        args = [jax.device_put(x, each) for x, each in zip(ARGS, specs, strict=True)]
        compiled = jax.jit(step(fused(biased))).lower(*args).compile()
        actual = compiled(*args)
    assert max(map(relative_error, actual[1], step(biased)(*ARGS)[1])) < 0.02
    gathered = re.findall(r"\[(?:\d+,)+16\]\S* all-gather", compiled.as_text())
    assert by_position or not gathered


@pytest.mark.slow
@STANDS_IN
def test_shard_map(partitioned):
    mesh = make_mesh((4,), ("a",))
    options = {"mesh": mesh, "in_specs": (P("a"),) * 3 + (P(),), "out_specs": P("a")}
    with jax.set_mesh(mesh):
        args = [jax.device_put(x, each) for x, each in zip(ARGS, options["in_specs"], strict=True)]
        inside, outside = (
            fused(jax.shard_map(biased, **options)),
            jax.shard_map(fused(biased), **options),
        )
        results = [jax.jit(step(fn))(*args)[1] for fn in (inside, outside)]
    for grads in results:
        assert max(map(relative_error, grads, step(biased)(*ARGS)[1])) < 0.02
