"""Trains a tiny Qwen3 with MaxText's own trainer, unedited, and resumes it from a checkpoint.

`use_mpjax` is the whole recipe. The rest checks it on a CPU, with synthetic data and no network:

    pip install --no-deps --target DIR -r benchmarks/requirements-maxtext.txt
    JAX_PLATFORMS=cpu unshare --net python examples/train_maxtext.py --packages DIR
"""

import argparse
import contextlib
import json
import os
import pathlib
import sys
import tempfile
from unittest import mock

import numpy as np
import optax

import mpjax

POLICY = "fast_bfloat16,params=bfloat16"
# MaxText's settings beside the wraps: mpjax chooses the dtypes and the kernel, and clips inside.
SETTINGS = {"dtype": "float32", "attention": "dot_product", "gradient_clipping_threshold": 0}


@contextlib.contextmanager
def use_mpjax(policy=POLICY, clip=1.0, **options):
    """Wraps MaxText's model, loss and optimizer. The options are those of `mpjax.optimizer`."""
    from maxtext.optimizers import optimizers
    from maxtext.trainers.pre_train import train
    from maxtext.utils import model_creation_utils

    from_config, get_optimizer = model_creation_utils.from_config, optimizers.get_optimizer

    def model(*args, **kwargs):
        return mpjax.with_policy(from_config(*args, **kwargs), policy)

    def optimizer(*args, **kwargs):
        tx = optax.chain(optax.clip_by_global_norm(clip), get_optimizer(*args, **kwargs))
        return mpjax.optimizer(tx, moments="int8", initial_scale=1, dynamic=False, **options)

    with (
        mock.patch.object(model_creation_utils, "from_config", model),
        mock.patch.object(train, "loss_fn", mpjax.autocast(train.loss_fn, policy)),
        mock.patch.object(optimizers, "get_optimizer", optimizer),
    ):
        yield


# MaxText imports these for clouds, profiles, tokenizers and converting checkpoints.
UNUSED = """
    pathwaysutils pathwaysutils.elastic xprof xprof.cli xprof.cli.tools huggingface_hub
    transformers tokenizers sentencepiece tiktoken tiktoken.load
    maxtext.checkpoint_conversion.utils.hf_model_configs
"""


def go_offline(packages):
    """Lets MaxText be imported from the directory `packages`, with no cloud."""
    os.environ["DECOUPLE_GCLOUD"] = "TRUE"
    sys.path.append(packages)
    sys.modules.update({name: mock.MagicMock() for name in UNUSED.split()})


def command_line(**settings):
    import maxtext

    base = pathlib.Path(maxtext.__file__).parent / "configs" / "base.yml"
    offline = {"dataset_type": "synthetic", "skip_jax_distributed_system": True}
    quiet = {"enable_tensorboard": False, "log_config": False, "override_model_config": True}
    return ["maxtext", str(base), *(f"{k}={v}" for k, v in (offline | quiet | settings).items())]


STEPS = 12
TINY = {
    "model_name": "qwen3-0.6b",
    "base_num_decoder_layers": 2,
    "base_emb_dim": 128,
    "base_mlp_dim": 256,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
    "logits_via_embedding": False,
    "max_target_length": 64,
    "per_device_batch_size": 4,
    "hardware": "cpu",
    "learning_rate": 1e-3,
    "learning_rate_schedule_steps": STEPS,
}


def losses_of(directory, name, steps, **settings):
    """Trains up to `steps`, from the run's checkpoint if it has one. Gives the new losses."""
    from maxtext.trainers.pre_train import train

    log = pathlib.Path(directory, f"{name}-{steps}.jsonl")
    run = {"base_output_directory": directory, "run_name": name, "metrics_file": log}
    train.main(command_line(**TINY | run | settings, steps=steps))
    return [json.loads(line)["learning/loss"] for line in log.read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--packages", required=True, metavar="DIR", help="where MaxText is")
    parser.add_argument("--weights", default="exact", choices=["exact", "stochastic"])
    args = parser.parse_args()
    go_offline(args.packages)
    with tempfile.TemporaryDirectory() as directory:
        fp32 = losses_of(directory, "fp32", STEPS, dtype="float32", attention="dot_product")
        with use_mpjax(weights=args.weights):
            whole = losses_of(directory, "whole", STEPS, **SETTINGS)
            resumed = losses_of(directory, "resumed", STEPS // 2, **SETTINGS)
            resumed += losses_of(directory, "resumed", STEPS, **SETTINGS)
    print("step     fp32    mpjax  resumed")
    for step, row in enumerate(zip(fp32, whole, resumed, strict=True)):
        print(f"{step:4}", *(f"{loss:8.4f}" for loss in row))
    assert resumed == whole  # a run that began again would have too many losses
    np.testing.assert_allclose(whole, fp32, rtol=0.01)


if __name__ == "__main__":
    main()
