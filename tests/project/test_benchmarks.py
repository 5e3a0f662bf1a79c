"""The benchmarks still run. Their figures are not judged, and those for a device only trace."""

import functools
import importlib
import json
import pathlib
import re
import sys

import jax
import numpy as np
import optax
import pytest

ROOT = pathlib.Path(__file__).parents[2]
SCRIPTS = sorted(path.stem for path in (ROOT / "benchmarks").glob("*.py"))

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _on_the_path(monkeypatch):
    for folder in ("examples", "benchmarks"):
        monkeypatch.syspath_prepend(ROOT / folder)
    monkeypatch.setenv("MPLBACKEND", "agg")
    width = "mpjax._src.fp8.quantization.MIN_WIDTH"
    monkeypatch.setattr(width, 256)  # as the models are narrow. A script may change it too


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *args):
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        importlib.import_module(script).main()
        return capsys.readouterr().out

    return run


def test_every_script_imports():
    for name in SCRIPTS:
        assert pathlib.Path(importlib.import_module(name).__file__).parent.name == "benchmarks"


@pytest.mark.filterwarnings("ignore:mpjax found an output layer", "ignore:This device")
def test_every_model_and_contender_traces():
    from contenders import NAMES, Contender
    from workloads import MODELS, applies, workload

    pairs = {(m, next(n for n in NAMES[3:] if applies(n, m, False))) for m in MODELS}
    for name in NAMES:
        pairs.update([(m, name) for m in ("llama", "llama1b") if applies(name, m, False)][:1])
    assert {name for _, name in pairs} == {n for n in NAMES if not re.match("hand.*fused", n)}
    for model, name in sorted(pairs):
        build, x, y = workload(model, small=True)
        contender = Contender(name, build)
        _, loss = jax.eval_shape(contender.step, jax.eval_shape(contender.init, x), x, y)
        assert loss.shape == (), (model, name)


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_chunked_baseline_has_the_loss_and_the_gradients_of_the_plain_one(is_tied):
    from published import Published, Sizes

    model = Published(Sizes(1, 16, 2, 1, 8, 32, 50, is_tied), "full", None)
    tokens, labels = jax.random.randint(jax.random.key(0), (2, 3, 16), 0, 50)
    variables = model.init(jax.random.key(1), tokens)

    def plain(variables):
        logits = model.apply(variables, tokens)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    expected = jax.value_and_grad(plain)(variables)
    found = jax.value_and_grad(model.apply)(variables, tokens, labels)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


# Each collective sends 36 MB, which takes 100 microseconds. The matmul takes 40.
START = "%s = (f32[9000000], f32[9000000]) reduce-scatter-start(%x)"
DONE = "%d = f32[9000000] reduce-scatter-done(%s)"
BLOCKING = "%b = f32[9000000] reduce-scatter(%x)"
MATMUL = (
    '%m = bf16[4000,4000] custom-call(%w, %w), custom_call_target="__cublas$gemm", '
    '"lhs_contracting_dimensions":["1"]'
)


@pytest.mark.parametrize(
    ("lines", "microseconds"),
    [
        ([BLOCKING, MATMUL], 140),
        ([MATMUL, START, DONE], 140),
        ([START, MATMUL, DONE], 100),
        ([START, *(MATMUL.replace("%m", f"%m{n}") for n in range(3)), DONE], 120),
        ([START, MATMUL, BLOCKING, DONE], 200),
        ([START, "%c = f32[9000000] copy(%x)", DONE], 124),
    ],
)
def test_the_estimate_counts_what_no_matmul_hides_of_a_collective(lines, microseconds):
    import hlo

    inputs = ["%x = f32[9000000] parameter(0)", "%w = bf16[4000,1000] parameter(1)"]
    program = "\n".join(["", "ENTRY %main {", *inputs, *lines, "}"])
    assert hlo.totals(program)["seconds"] == pytest.approx(microseconds * 1e-6)


def test_train_step(run):
    names = "hand-bf16", "mpjax-bf16"
    output = run("train_step", "--models", "gru", "--rounds", 1, "--contenders", *names)
    for name in names:
        assert re.search(rf"\| gru \| {name}( \| [\d.]+){{4}} \|", output)


def test_compact_state(run):
    assert re.search(r"\| [\d.]+% \| [\d.]+% \|", run("compact_state", "--steps", 2))


def test_optimizer(monkeypatch, capsys):
    import optimizer

    monkeypatch.setattr(optimizer, "LAYER", [(64, 64)])
    monkeypatch.setattr("compilers.compiled", lambda _, fn, *args: fn.lower(*args).compile())
    optimizer.main("v5e", 1)  # whose figures need no reading of a GPU's program
    assert capsys.readouterr().out.count("seconds_to_build") == len(optimizer.OPTIMIZERS)


def test_tracing(run):
    assert [json.loads(x)["layers"] for x in run("tracing", "--layers", 2).splitlines()] == [2] * 4


def test_inference(run):
    assert sum(json.loads(x)["ms"] > 0 for x in run("inference", "--rounds", 1).splitlines()) == 5


def test_plot(run, tmp_path):
    row = {"task": "resnet", "loss": {1: 2.0, 2: 1.0}}
    rows = (json.dumps({**row, "contender": name}) for name in ("fp32", "mpjax-bf16"))
    (lines := tmp_path / "curves.jsonl").write_text("\n".join(rows))
    run("plot", lines, "--output", tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
