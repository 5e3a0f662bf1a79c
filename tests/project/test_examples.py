"""The examples, run as a user runs them. Those marked `pretrained` download a model."""

import os
import pathlib
import re
import signal
import subprocess
import sys
import time

import jax
import orbax.checkpoint as ocp
import pytest
from support.helpers import assert_identical

pytestmark = pytest.mark.skipif(jax.default_backend() == "tpu", reason="pytest holds the TPU")
ROOT = pathlib.Path(__file__).parents[2]


def start(name, *args):
    environment = {**os.environ, "XLA_FLAGS": "", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "examples" / name, *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def run(name, *args):
    with start(name, *args) as process:
        output = process.stdout.read()
    assert process.returncode == 0
    return output


def figure(before, output):
    return float(re.search(re.escape(before) + r"\s*([\d.e+-]+)", output)[1])


@pytest.mark.slow
def test_resnet_in_nnx():
    output = run("train_resnet.py", "--api", "nnx", "--policy", "mixed_float16")
    assert figure("mixed_float16", output) >= 97


@pytest.mark.slow
def test_equinox_in_float16():
    output = run("train_equinox.py", "--policy", "mixed_float16")
    assert figure("mixed_float16", output) >= 97 and "3 of 3 BatchNorms folded" in output


@pytest.mark.parametrize("api", ["linen", pytest.param("nnx", marks=pytest.mark.exhaustive)])
@pytest.mark.slow
def test_resnet(api):
    output = run("train_resnet.py", "--api", api)
    exact, *halves = (figure(p, output) for p in ("float32", "mixed_bfloat16", "mixed_float16"))
    assert min(exact, *halves) >= 97
    assert all(abs(half - exact) <= 1 for half in halves)


@pytest.mark.cpu_only("the example does not ask for deterministic kernels")
@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))  # three runs, one step

    def arguments(name):
        return "--policy", "mixed_float16", "--epochs", 4, "--checkpoint-dir", tmp_path / name

    whole, killed = (tmp_path / name / "linen-mixed_float16" for name in ("whole", "killed"))
    run("train_resnet.py", *arguments("whole"))
    with start("train_resnet.py", *arguments("killed")) as process:
        while process.poll() is None and not (killed / "1").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (killed / "4").exists()
    run("train_resnet.py", *arguments("killed"))
    restore = ocp.StandardCheckpointer().restore
    assert_identical(restore(killed / "4" / "default"), restore(whole / "4" / "default"))


@pytest.mark.slow
def test_detector():
    output = run("train_detector.py")
    (mixed_iou, mixed_unlike), (_, cast_unlike) = re.findall(r"IoU (\S+), (\d+) anchors", output)
    assert float(mixed_iou) > 0.75
    assert int(mixed_unlike) == 0 < int(cast_unlike)


@pytest.mark.cpu_only("it makes four devices of the CPU")
@pytest.mark.slow
def test_sharded():
    output = run("train_sharded.py")
    assert "4 devices, 1 skipped" in output
    assert figure("accuracy:", output) > 97


@pytest.mark.pretrained
def test_audit_t5():
    output = run("audit_t5.py")
    assert "100% of the logits are NaN" in output
    assert "DenseReluDense/wo': 'float32'" in output
    assert figure("with these rules:", output) >= 84
    assert figure("error of the logits:", output) <= 1e-3
    assert figure("agree with fp32:", output) == 100


@pytest.mark.pretrained
def test_rules_halve_the_error_of_t5_in_bfloat16():
    output = run("audit_t5.py", "--policy", "mixed_bfloat16")
    assert figure("error of the logits:", output) <= figure("Error without rules:", output) / 2
    assert figure("with these rules:", output) > 50


@pytest.mark.pretrained
def test_serve_resnet18():
    output = run("serve_resnet18.py")
    assert figure("That is", output) <= 0.52
    assert figure("for_inference", output) <= 5e-3
    assert re.search(r"for_inference .* 10 of 10", output)


@pytest.mark.pretrained
def test_finetune_lora():
    output = run("finetune_lora.py")
    first, *_, last = map(float, re.search(r"Losses: (.*)", output)[1].split())
    assert last < first / 10
    assert re.search(r"Before: The capital of Italy is Rome", output)
    assert "After: Ahoy! Set sail for Rome, matey.\nCache: bfloat16" in output
    assert re.search(r"Base: .* in bfloat16\nAdapters: .* in float32", output)


@pytest.mark.cpu_only("the example does not ask for deterministic kernels")
@pytest.mark.pretrained
def test_finetune_learns_and_resumes_bit_for_bit(tmp_path):
    def tune(name, updates):
        folder = tmp_path / name
        return run("finetune.py", "--rate", 1e-4, "--updates", updates, "--checkpoint-dir", folder)

    first, resumed, whole = tune("resumed", 1), tune("resumed", 3), tune("whole", 3)
    assert "Resumed after update 1" in resumed and "Skipped batches: 0" in whole
    assert figure("of the model:", whole) < figure("of the model:", first) - 0.02
    assert figure("EMA, run in fp32:", whole) < figure("EMA, run in fp32:", first)
    restore = ocp.StandardCheckpointer().restore
    assert_identical(*(restore(tmp_path / x / "3" / "default") for x in ("resumed", "whole")))


@pytest.mark.pretrained
def test_generate_t5():
    exact, bf16, fp16 = re.findall(r"\(matmuls: (.*)\)\n((?: .*\n){3})", run("generate_t5.py"))
    assert "Das Haus" in exact[1] and exact[1] == bf16[1] == fp16[1]
    assert (bf16[0], fp16[0]) == ("193 in bf16", "191 in f16, 2 in f32")
