"""No matmul stays in fp32 without a word, whatever holds it."""

import contextlib
import gc
import importlib
import inspect
import re
import traceback

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax._src import hijax
from jax._src.interpreters import ad, batching, mlir, partial_eval
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import custom_partitioning, jet, ode, pallas
from jax.extend.core import Primitive, jaxpr_as_fun
from support.helpers import dense, dtypes_used, lowered_matmuls, normal, relative_error, residuals

import mpjax
from mpjax._src.ir.kinds import KINDS, Kind

half = mpjax.autocast(policy="mixed_bfloat16")
X, W = normal(0, 8, 8), dense(1, 8, 8)


def higher_order_primitives():
    """Those with a rule that takes a jaxpr, as far as the names of its parameters tell."""
    modules = "checkify compute_on fused ode pallas.fuser sparse xla_metadata"
    for module in modules.split():
        with contextlib.suppress(ImportError):  # not in every JAX
            importlib.import_module(f"jax.experimental.{module}")
    tables = [
        ad.primitive_jvps,
        batching.fancy_primitive_batchers,
        partial_eval.custom_staging_rules,
        {primitive: getattr(entry, "rule", entry) for primitive, entry in mlir._lowerings.items()},
    ]
    for primitive in [each for each in gc.get_objects() if issubclass(type(each), Primitive)]:
        rules = [primitive.impl, *(table[primitive] for table in tables if primitive in table)]
        names = " ".join(name for rule in rules for name in inspect.signature(rule).parameters)
        if re.search(r"jaxpr|branches|\bcall\b|callee", names):
            yield primitive.name


def test_every_higher_order_primitive_is_entered_or_reported():
    found = set(higher_order_primitives()) - {"unknown_call"}
    assert {"cond", "custom_vmap_call", "jit", "linear_call", "pallas_call", "scan"} < found
    known = Kind.CALL | Kind.SOLVER | Kind.KERNEL | Kind.OPAQUE | Kind.SCALAR_BODY
    assert not {name for name in found if not KINDS.get(name, Kind.UNKNOWN) & known}


def with_rule(**options):
    fn = jax.custom_vjp(jnp.matmul)
    fn.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g), **options)
    return fn


def linear_call(x, w):
    return jax.custom_derivatives.linear_call(lambda w, x: x @ w, lambda w, g: g @ w.T, w, x)


def gradient(fn):
    return jax.value_and_grad(lambda x, w: jnp.tanh(fn(x, w)).sum())


def with_batching_rule():
    fn = jax.custom_batching.custom_vmap(lambda x, w: x @ w)
    fn.def_vmap(lambda _size, _batched, x, w: (2 * x @ w, True))
    return fn


ENTERED = {
    "optimize_remat": lambda wrap: gradient(wrap(with_rule(optimize_remat=True))),
    "optimize_remat-unused": lambda wrap: (
        lambda x, w: jax.vjp(wrap(with_rule(optimize_remat=True)), x, w)[0]
    ),
    "custom_vmap": lambda wrap: jax.vmap(wrap(with_batching_rule()), (0, None)),
    "sequential_vmap": lambda wrap: jax.vmap(
        wrap(jax.custom_batching.sequential_vmap(lambda x, w: x @ w)), (0, None)
    ),
    "linear_call": lambda wrap: gradient(wrap(linear_call)),
}


@pytest.mark.parametrize("build", ENTERED.values(), ids=ENTERED)
def test_entered(build):
    assert dtypes_used(build(half), X, W) == {"bf16"}
    assert 0 < relative_error(build(half)(X, W), build(lambda f: f)(X, W)) < 0.02


def test_a_constant_residual_reaches_its_rule_as_a_jax_array():
    def loss(w):
        times = jnp.array([0.0, 1.0])
        return ode.odeint(lambda y, _, w: jnp.tanh(y @ w), X, times, w, rtol=0.01, atol=0.01).sum()

    assert dtypes_used(jax.grad(half(loss)), W) == {"bf16", "f32"}  # the solver asks for HIGHEST


def partitioned():
    fn = custom_partitioning.custom_partitioning(lambda x, w: x @ w)
    fn.def_partition(lambda *_: None, sharding_rule="i k, k j -> i j")
    return fn


def hijax_matmul(x, w):
    class Product(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self):
            self.in_avals, self.out_aval = (jax.typeof(x), jax.typeof(w)), jax.typeof(x)
            self.params = {}
            super().__init__()

        def expand(self, x, w):
            return x @ w

    return Product()(x, w)


unknown_call_p = Primitive("unknown_call")
unknown_call_p.def_impl(lambda *args, jaxpr: jaxpr_as_fun(jaxpr)(*args)[0])
unknown_call_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals[0])

REPORTED = {
    "composite": lax.composite(lambda x, w: x @ w, name="my.matmul"),
    "custom_partitioning": partitioned(),
    "Product": hijax_matmul,
    "call_exported": lambda x, w: EXPORTED.call(x, w),
    "unknown_call": lambda *a: unknown_call_p.bind(*a, jaxpr=jax.make_jaxpr(jnp.matmul)(X, W)),
}
EXPORTED = jax.export.export(jax.jit(jnp.matmul))(X, W)


@pytest.mark.parametrize("name", REPORTED)
def test_reported_even_beside_a_converted_matmul(name):
    def fn(x, w):
        return REPORTED[name](x @ w, w)

    with pytest.warns(match=f"cannot convert, because it is inside {name}"):
        assert relative_error(half(fn)(X, W), X @ W @ W) < 0.02
    half(lambda x, w: mpjax.full_precision(REPORTED[name])(x @ w, w))(X, W)  # this is meant
    report = mpjax.audit(half(fn), X, W)
    assert f"it is inside {name}" in str(report)
    if name == "call_exported":  # whose FLOPs are not known
        assert "Others run in fp32" in str(report)
    else:
        assert report.half_share == 0.5


def test_custom_root_is_converted_or_reported(recwarn):
    def fn(x, w):
        return lax.custom_root(
            lambda z: z @ w / 20 + x - z, x, lambda g, z: z + g(z), lambda _, y: -y
        )

    is_converted = dtypes_used(half(fn), X, W) == {"bf16"}
    assert is_converted != any("inside CustomRoot" in str(each.message) for each in recwarn)


def test_a_kernel_is_left_alone_and_audit_says_so():
    def kernel(x, w, out):
        out[...] = x[...] @ w[...]

    call = pallas.pallas_call(kernel, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    with pytest.warns(match="could convert none, because it is inside pallas_call"):
        half(call)(X, W)
    assert mpjax.audit(half(lambda x, w: call(x @ w, w)), X, W).half_share == 0.5


def test_the_warning_names_the_real_cause():
    with pytest.warns(match="because it is an outer product") as caught:
        half(jnp.matmul)(jnp.ones((4, 1)), jnp.ones((1, 3)))
    assert "precision=" not in str(caught[0].message)


@contextlib.contextmanager
def flag(name):
    if not hasattr(jax.config, name):
        pytest.skip(f"this JAX has no {name}")
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, False)


def test_scan3():
    def fn(x, w):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=2)[0]

    expected = gradient(fn)(X, W)
    with flag("jax_scan3"):
        assert dtypes_used(gradient(half(fn)), X, W) == {"bf16"}
        assert relative_error(gradient(half(fn))(X, W), expected) < 0.02


policies = jax.checkpoint_policies


@pytest.mark.parametrize("is_remat3", [False, True])
@pytest.mark.parametrize("policy_is", ["outside", "inside"])
@pytest.mark.parametrize(
    "saving", [None, policies.dots_saveable, policies.save_only_these_names("hidden")]
)
def test_checkpoint_policies_keep_their_meaning(saving, policy_is, is_remat3):
    def block(x, w):
        hidden = checkpoint_name(jnp.tanh(x @ w[:, :6]), "hidden")
        return jnp.tanh(hidden @ w[:6, :5])  # a head, whose result is not rounded

    def remat(fn):
        return lambda x, w: jax.checkpoint(fn, policy=saving)(x, w)

    with flag("jax_remat3") if is_remat3 else contextlib.nullcontext():
        converted = half(remat(block)) if policy_is == "outside" else remat(half(block))
        shapes, counts = [], []
        for fn in (converted, remat(block)):
            shapes.append(sorted(leaf.shape for leaf in residuals(fn, X, W)))
            counts.append(len(lowered_matmuls(gradient(fn), X, W)))
        assert (shapes[0], counts[0]) == (shapes[1], counts[1])
        assert dtypes_used(gradient(converted), X, W) == {"bf16"}
        assert relative_error(gradient(converted)(X, W), gradient(block)(X, W)) < 0.02


def test_jet_runs_in_float32_with_a_warning_or_is_refused():
    def fn(x):
        return jnp.tanh(x @ W)

    with pytest.warns(match="jet"):
        assert relative_error(jet.jet(half(fn), (X,), ([X, X],)), jet.jet(fn, (X,), ([X, X],))) == 0
    with pytest.raises(NotImplementedError, match="Remove the inner"):
        jet.jet(jax.jit(half(fn)), (X,), ([X, X],))


def test_a_fixed_reduction_order_is_left_alone():
    if "reduction_order" not in inspect.signature(lax.dot).parameters:
        pytest.skip("this JAX has no reduction_order")

    def fn(x, w):
        return lax.dot(x, w, reduction_order="linear")

    with pytest.warns(match="reduction_order"):
        assert relative_error(jax.jit(half(fn))(X, W), jax.jit(fn)(X, W)) == 0


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.grad], ids=["eager", "jit", "grad"])
def test_debug_nans_names_the_line(wrap):
    def fn(x):
        return jnp.log(-(x @ x)).sum()

    with jax.debug_nans(True), pytest.raises(FloatingPointError) as caught:
        wrap(half(fn))(jnp.ones((8, 8)))
    assert "jnp.log(-(x @ x))" in "".join(traceback.format_exception(caught.value))
