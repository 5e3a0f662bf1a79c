"""The kernels behind `attention=fused`, and their partitioning."""

import functools
import math
import pickle
import re
import types

import jax
import jax.numpy as jnp
import pytest
from jax import P
from support import cudnn_stand_in
from support.attention_forms import FUSED, attend, holes, tri
from support.engine import gradients
from support.helpers import make_mesh, normal, relative_error

import mpjax
from mpjax._src.attention import cudnn, kernel_mask, kernels, primitives, splash, unfused
from mpjax._src.attention.matching import Stage
from mpjax._src.compat import jax_cudnn
from mpjax._src.util import devices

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
    monkeypatch.setattr(primitives, "_kernel_for", lambda *_: uses.append(kernel) or kernel)
    return uses


def with_cudnn(monkeypatch):
    for name in ("forward", "backward"):
        monkeypatch.setattr(jax_cudnn, name, getattr(cudnn_stand_in, name))
    return standing_in(monkeypatch, kernels.KERNELS["cuda"])


MASKS = [
    "select into a bias",
    "grouped",
    "padded window",
    "Linen",
    "window on both sides",
    "padding",
    "packed",
    "MaxText",
    "left padding",
    "mild padding",
    "padded queries",
    "two added masks",
    "two fills",
    "added and random",
    "random",
    "backwards",
    "wider values",
]
BIASES = ["bias plus a mask", "bias, then masks", "bias that undoes a mask", "bias and mask"]


@pytest.mark.parametrize("name", MASKS)
@STANDS_IN
@pytest.mark.slow
def test_splash_attention_in_interpret_mode(name, monkeypatch):
    passes = (functools.partial(fn, interpret=True) for fn in (splash.forward, splash.backward))
    uses = standing_in(monkeypatch, kernels.Kernel(splash.obstacle, *passes))
    monkeypatch.setattr(splash, "_MAX_KEY_BLOCKS", 8 * (MASKS.index(name) % 2))
    assert_follows_float32(FUSED[name][0], *operands(2, 384 if "window" in name else 128))
    assert len(uses) >= 2  # forward and backward


@pytest.mark.parametrize("name", ["window", "causal and padded", "packed", "combine_masks"])
@STANDS_IN
@pytest.mark.sampled(4)
def test_splash_attention_is_sent_no_whole_mask(name):
    traced = jax.jit(fused(FUSED[name][0])).trace(*operands(2, 2048))
    call = re.search("tpu_custom_call.*", traced.lower(lowering_platforms=("tpu",)).as_text())[0]
    shapes = re.findall(r"tensor<([\dx]+)x[a-z]", call)
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) < 2048**2


def causal_with_bias(q, k, v, bias):
    return attend(lambda s: jnp.where(tri(s) & holes(s), s + bias, -1e9))(q, k, v)


@pytest.mark.parametrize("length", [7, 6, 63, 64])
@pytest.mark.parametrize("name", ["trained bias", "trained causal bias", *BIASES, *MASKS])
@STANDS_IN
@pytest.mark.sampled(17)
def test_what_is_sent_to_cudnn(name, length, monkeypatch):
    fn, extra = with_bias((length, length)) if "trained" in name else (FUSED[name][0], [])
    uses = with_cudnn(monkeypatch)
    monkeypatch.setattr(kernel_mask, "MIN_KEYS_TO_BRANCH", 8 if length == 6 else 7)
    fn = causal_with_bias if name == "trained causal bias" else fn
    assert_follows_float32(fn, *operands(2, length), *extra)
    assert len(uses) >= 2  # forward and backward


@STANDS_IN
def test_a_batch_that_cudnn_cannot_launch_is_split(monkeypatch):
    with_cudnn(monkeypatch)
    monkeypatch.setattr(cudnn, "_MAX_BLOCKS", 2)
    monkeypatch.setattr(cudnn_stand_in, "MOST_EXAMPLES", 2)
    fn, extra = with_bias((2, 7, 7))
    assert_follows_float32(fn, *operands(5, 7, heads=2), *extra)
    assert_follows_float32(FUSED["packed"][0], *operands(5, 7, heads=2))


@pytest.mark.parametrize(("version", "has_it"), [(91701, False), (91800, True)])
@STANDS_IN
def test_only_a_new_cudnn_differentiates_a_bias_for_each_example(version, has_it, monkeypatch):
    uses = []
    with_cudnn(monkeypatch)
    monkeypatch.setattr(jax_cudnn, "version", lambda: version)
    monkeypatch.setattr(
        jax_cudnn, "backward", lambda *a: uses.append(a) or cudnn_stand_in.backward(*a)
    )
    assert_follows_float32(causal_with_bias, *operands(2, 8), normal(4, 4, 8, 8))
    assert bool(uses) == has_it


@pytest.mark.parametrize("stale", [jnp.nan, 3e4])
@pytest.mark.parametrize("name", ["mask", "bias", "bias last"])
@pytest.mark.parametrize("kernel", ["cudnn", "unfused"])
@STANDS_IN
@pytest.mark.sampled(3)
def test_stale_keys_behind_a_mask_are_ignored(kernel, name, stale, monkeypatch):
    # The second example has no key at all.
    (q, k, v), is_used = operands(2, 16), jnp.arange(16) < jnp.array([[9], [0]])
    bias, kept = normal(3, 4, 16, 16), is_used[:, None, None]
    masked = {
        "mask": lambda s: jnp.where(kept, s, -1e9),
        "bias": lambda s: jnp.where(kept, s + bias, -1e9),
        "bias last": lambda s: jnp.where(kept, s, -1e9) + bias,
    }
    fn = attend(masked[name])
    if kernel == "cudnn":
        with_cudnn(monkeypatch)
    jax.clear_caches()
    run = mpjax.autocast(fn, "mixed_float16,attention=fused")
    actual = jax.jit(run)(q, jnp.where(is_used[..., None, None], k, stale), v)
    assert relative_error(actual, fn(q, k, v)) < 0.002


@STANDS_IN
@pytest.mark.parametrize("half", ["bfloat16", "float16"])
def test_cudnn_transposes_the_values(half, monkeypatch):
    def transposed(fn, q, k, v):
        return jax.linear_transpose(functools.partial(fn, q, k), v)(v)[0]

    uses = with_cudnn(monkeypatch)
    fn, args = FUSED["left padding"][0], operands(2, 7)
    converted = mpjax.autocast(fn, f"mixed_{half},attention=fused")
    actual, expected = (jax.jit(functools.partial(transposed, f))(*args) for f in (converted, fn))
    assert relative_error(actual, expected) < 0.02 and uses


@STANDS_IN
def test_a_bias_that_two_kernels_round_differently_masks_no_row(monkeypatch):
    def fn(q, k, v, a, b):
        kept = jnp.tri(130, dtype=bool) & (k[:, None, None, :, 0, 0] > -1).at[1, ..., :3].set(False)

        def biased(s):  # either product may be fused with the sum
            return jnp.where(kept, s, -1e9) + a[:, :1, :1] * b + 0.3 * a[:1, :1]

        return attend(biased)(q, k, v)

    with_cudnn(monkeypatch)
    assert_follows_float32(fn, *operands(2, 130), normal(3, 4, 130, 130), normal(4, 1, 130, 130))


def test_a_row_that_is_masked_whole_and_then_scaled_keeps_its_keys():
    @jax.jit  # the product may be fused with the subtraction of its own maximum
    def dense(mask):
        stages = [Stage("add"), Stage("scale", number=0.3)]
        return kernel_mask._shifted(stages, None, jnp.zeros(8), (1 - mask) * -1e9, 1.0)[0]

    assert dense(jnp.zeros((8, 8), bool)).all()


def test_an_infinite_bias_gives_nan_as_it_does_in_float32():
    fn, (bias,) = with_bias((4, 8, 8))
    args = *operands(2, 8), bias.at[1, 2, 3].set(jnp.inf)
    assert (jnp.isnan(fused(fn)(*args)) == jnp.isnan(fn(*args))).all()


@pytest.mark.parametrize("axis_type", ["Explicit", "Auto"])
@STANDS_IN
@pytest.mark.sampled(2)
def test_only_some_devices_have_rows_that_are_masked_whole(axis_type, monkeypatch):
    def padded(q, k, v, offsets):
        return attend(lambda s: s + offsets)(q, k, v)

    uses = with_cudnn(monkeypatch)
    kept = jnp.tri(6, dtype=bool) & (jnp.arange(6) >= jnp.array([0, 0, 3, 0]).reshape(4, 1, 1, 1))
    args = *operands(4, 6), jnp.where(kept, 0, -1e9)
    expected = jax.jit(jax.grad(lambda *a: jnp.sin(padded(*a)).sum(), (0, 1, 2)))(*args)
    with jax.set_mesh(make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, axis_type),))):
        run = jax.jit(jax.grad(lambda *a: jnp.sin(fused(padded)(*a)).sum(), (0, 1, 2)))
        actual = jax.device_get(run(*jax.device_put(args, P("data"))))
    assert max(map(relative_error, actual, expected)) < 0.02 and uses


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="it needs a GPU or a TPU")
@pytest.mark.parametrize("length", [512, 256, 197, 192, 191])
@pytest.mark.parametrize("name", ["tril", "bias", "trained", *BIASES, *MASKS])
def test_the_real_kernel(name, length):
    fn, extra = with_bias((4, length, length)) if name == "trained" else (FUSED[name][0], [])
    args = *operands(2, length, size=64), *extra
    if jax.default_backend() == "tpu" and (length % 128 or name in ("bias", "trained", *BIASES)):
        pytest.skip("splash attention does not take it")
    device = devices.default_device()
    if device.platform == "rocm" or (device.platform == "cuda" and device.compute_capability < 8):
        pytest.skip("this GPU has no kernel")
    if device.platform == "cuda" and name == "wider values" and device.compute_capability < 9:
        pytest.skip("two head sizes need Hopper")
    assert re.search("fmha|tpu_custom_call", jax.jit(fused(fn)).lower(*args).compile().as_text())
    assert_follows_float32(fn, *args)


# The platform, the name, and the head sizes of keys and values; with a part of the reason.
DEVICES = {
    ("cuda", "Tesla V100-SXM2-16GB", 16, 16): "Ampere",
    ("cuda", "Tesla T4", 16, 16): "Ampere",
    ("rocm", "AMD Instinct MI300X", 16, 16): "rocm devices have no kernel",
    ("tpu", "TPU v5 lite", 16, 16): "multiples of 128",
    ("cuda", "NVIDIA A100-SXM4-40GB", 128, 128): None,
    ("cuda", "NVIDIA A100-SXM4-40GB", 128, 64): "Hopper",
    ("cuda", "NVIDIA H100 80GB HBM3", 256, 256): None,
    ("cuda", "NVIDIA GH200 480GB", 192, 128): None,
    ("cuda", "NVIDIA B200", 160, 160): "Hopper",
    ("cuda", "NVIDIA GeForce RTX 5090", 256, 256): "Hopper",
}


@pytest.mark.parametrize("case", DEVICES, ids=str)
@STANDS_IN
def test_devices_that_it_does_not_take(case, monkeypatch):
    monkeypatch.setattr(devices, "default_device", lambda: devices.Device(*case[:2]))
    monkeypatch.setattr(jax_cudnn, "version", lambda: 92000)
    shapes = [jax.ShapeDtypeStruct((2, 8, 2, n), float) for n in (case[2], *case[2:])]
    ((_, reason),) = mpjax.audit(fused(attend()), *shapes).attention
    assert reason is None if DEVICES[case] is None else DEVICES[case] in reason


@pytest.mark.parametrize(
    ("kind", "version", "platform"),
    [
        ("GRID A100-4C", "PJRT C API\ncuda 12090", "cuda"),
        ("Orin", "cuda 12060", "cuda"),
        ("Instinct MI300X", "PJRT C API\nrocm 60342", "rocm"),
        ("Unnamed", "rocm 60342", "rocm"),
    ],
)
def test_the_back_end_says_whose_gpu_it_is(kind, version, platform, monkeypatch):
    client = types.SimpleNamespace(platform_version=version)
    gpu = types.SimpleNamespace(platform="gpu", device_kind=kind, client=client)
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    assert devices.default_device() == (platform, kind)


@STANDS_IN
def test_on_a_cpu_audit_says_which_devices_would_fuse():
    def outcome(length, size):
        shape = jax.ShapeDtypeStruct((2, length, 2, size), float)
        report = mpjax.audit(fused(FUSED["causal and padded"][0]), shape, shape, shape)
        return report.attention[0], str(report)

    found, text = outcome(128, 256)
    assert (found.form, found.devices) == ("causal + key padding", ("Hopper GPUs", "TPUs"))
    assert "'causal + key padding', supported on Hopper GPUs, TPUs" in text
    assert vars(pickle.loads(pickle.dumps(found))) == vars(found)
    assert outcome(100, 64)[0].devices == ("Ampere GPUs", "Hopper GPUs", "Blackwell GPUs")
    assert re.search("on a GPU .* not 20, and on a TPU .* not 100", outcome(100, 20)[0].reason)


@STANDS_IN
def test_given_shapes_audit_does_not_read_a_mask():
    model = fused(lambda mask, *qkv: attend(lambda s: jnp.where(mask, s, -1e9))(*qkv))
    mask, arrays = jnp.tri(8, dtype=bool), operands(2, 8)
    assert mpjax.audit(model, mask, *arrays).attention[0].form == "causal"
    assert mpjax.audit(model, mask, *jax.eval_shape(lambda: arrays)).attention[0].form == "mask"


@pytest.mark.parametrize("trains", [False, True])
@STANDS_IN
def test_cudnn_gets_one_mask_for_all_heads_and_only_a_trained_bias_a_gradient(trains, monkeypatch):
    def backward(options, bias_grad, *arrays):
        sent.append((bias_grad, arrays[3].shape))
        return cudnn_stand_in.backward(options, bias_grad, *arrays)

    def loss(*args):
        return fused(jax.nn.dot_product_attention)(*args).sum()

    sent, bias, mask = [], normal(3, 1, 1, 1, 8), jnp.ones((2, 1, 1, 8), bool)
    with_cudnn(monkeypatch)
    monkeypatch.setattr(jax_cudnn, "backward", backward)
    jax.jit(jax.grad(loss, 3 if trains else 0)).lower(
        *operands(2, 8), bias, None if trains else mask
    )
    assert sent[0] == ((True, (1, 4, 8, 8)) if trains else (False, (2, 1, 8, 8)))


@pytest.mark.parametrize("others", [1, 2])
@STANDS_IN
def test_a_partly_manual_shard_map_is_declined(others):
    mesh = make_mesh((2, others), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    options = {"mesh": mesh, "in_specs": P("data"), "out_specs": P("data"), "axis_names": {"data"}}
    with jax.set_mesh(mesh), pytest.warns(UserWarning, match="leaves some axes to the compiler"):
        jax.jit(jax.shard_map(fused(attend()), **options)).trace(*operands(2, 8))


@STANDS_IN
def test_it_is_lowered_for_the_gpu_that_it_was_traced_for(monkeypatch):
    monkeypatch.setattr(devices, "device_for", lambda _: devices.Device("cuda", "NVIDIA H100"))
    monkeypatch.setattr(jax_cudnn, "version", lambda: 92000)
    traced = jax.jit(fused(attend())).trace(*operands(2, 8, size=256))
    assert "__cudnn$fmha" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_jax_takes_the_calls_to_cudnn():
    """Its private primitives, as far as that can be checked without a GPU."""

    def both(*inputs):
        options = jax_cudnn.Options(0.5, is_causal=True, window=4)
        result, logsumexp = jax_cudnn.forward(options, True, *inputs, None)
        return logsumexp, *jax_cudnn.backward(
            options, True, *inputs, None, logsumexp, result, result
        )

    shapes = [(2, 8, 4, 16), (2, 8, 2, 16), (2, 8, 2, 32), (1, 4, 8, 8)]
    traced = jax.jit(both).trace(*(jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes))
    assert [x.shape for x in traced.out_info] == [(2, 4, 8), *shapes]
    if jax.default_backend() == "cpu":
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("__cudnn$fmha") >= 2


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
    monkeypatch.setattr(jax_cudnn, "version", lambda: 92000)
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
    monkeypatch.setattr(kernels, "run_forward", lambda _, *args: unfused.forward(*args[:2]))
    monkeypatch.setattr(kernels, "run_backward", lambda _, *args: unfused.backward(*args))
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


@pytest.mark.parametrize("names", [("x", "y"), ("model", "data")], ids=str)
@pytest.mark.parametrize("key_heads", [4, 1])
@STANDS_IN
@pytest.mark.sampled(3)
def test_no_name_of_a_mesh_axis_moves_the_operands(names, key_heads, monkeypatch):
    def fn(q, k, v, bias):
        return jax.nn.dot_product_attention(q, k, v, bias, is_causal=True)

    with_cudnn(monkeypatch)
    args, spec = [ARGS[0], *operands(4, 12, key_heads)[1:], ARGS[3]], P(names[0], None, names[1])
    specs = [spec, *[spec if key_heads > 1 else P(names[0])] * 2, P(None, names[1])]
    with jax.set_mesh(make_mesh((2, 2), names, (jax.sharding.AxisType.Auto,) * 2)):
        placed = jax.device_put(args, specs)
        compiled = jax.jit(step(fused(fn))).lower(*placed).compile()
        actual = compiled(*placed)
    assert max(map(relative_error, actual[1], step(fn)(*args)[1])) < 0.02
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@STANDS_IN
@pytest.mark.slow
def test_one_mesh_axis_may_cover_both_the_heads_and_their_groups(monkeypatch):
    def fn(q, k, v, bias):
        return jax.nn.dot_product_attention(q, k, v, bias)

    with_cudnn(monkeypatch)
    args = [ARGS[0], *operands(4, 12, 2)[1:], ARGS[3]]
    with jax.set_mesh(make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))):
        actual = jax.jit(step(fused(fn)))(*jax.device_put(args, [P(None, None, "x"), *[P()] * 3]))
    assert max(map(relative_error, actual[1], step(fn)(*args)[1])) < 0.02


@STANDS_IN
@pytest.mark.slow
def test_the_query_may_be_sharded_unevenly(monkeypatch):
    def fn(q, k, v):
        return attend()(jax.lax.with_sharding_constraint(q, P(None, None, "x")), k, v)

    with_cudnn(monkeypatch)
    with jax.set_mesh(make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))):
        args = jax.device_put(operands(3, 8, heads=6), P())
        assert relative_error(jax.jit(fused(fn))(*args), jax.jit(fn)(*args)) < 0.02


@STANDS_IN
def test_the_compilation_cache_can_tell_partitioned_kernels_apart(monkeypatch):
    def program(is_causal):
        fn = fused(lambda *a: jax.nn.dot_product_attention(*a, is_causal=is_causal))
        text = jax.jit(fn).lower(*jax.device_put(ARGS[:3], P("x"))).as_text()
        (call,) = re.findall("@CustomSPMDPartitioning.*?(backend_config.*)", text)
        return re.sub(r'backend_config = "\d+"', "", call)  # an address

    with_cudnn(monkeypatch)
    with jax.set_mesh(make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))):
        assert program(True) == program(True) != program(False)


@STANDS_IN
def test_a_mask_may_come_from_outside_auto_axes():
    def fn(q, k, v, is_token):
        inside = jax.sharding.auto_axes(
            lambda mask, *qkv: attend(lambda s: jnp.where(mask, s, -1e9))(*qkv), out_sharding=P("a")
        )
        return inside(jnp.tri(12, dtype=bool) & is_token[:, None, None], q, k, v)

    with jax.set_mesh(make_mesh((2,), ("a",), (jax.sharding.AxisType.Explicit,))):
        args = jax.device_put((*ARGS[:3], ARGS[0][..., 0, 0] > -1), P("a"))
        assert relative_error(jax.jit(fused(fn))(*args), jax.jit(fn)(*args)) < 0.02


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
