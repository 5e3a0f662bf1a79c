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
