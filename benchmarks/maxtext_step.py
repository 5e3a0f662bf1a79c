"""MaxText's own train step, unedited, with its best settings and with mpjax, compiled for an H100.

    pip install --no-deps --target DIR -r benchmarks/requirements-maxtext.txt
    SCRIPT=maxtext_step.py benchmarks/compile_for h100 --packages DIR --model qwen3-0.6b

It prints a line of JSON for each contender. The wraps are those of examples/train_maxtext.py.
"""

import argparse
import contextlib
import json
import pathlib
import sys
import tempfile
import time

import compilers
import jax
from flax.core.spmd import logical_axis_rules

from examples.train_maxtext import SETTINGS, command_line, go_offline, use_mpjax

LENGTH = 4096
CUDNN = {"attention": "cudnn_flash_jax"}
# The settings with which NVIDIA's JAX-Toolbox timed Llama 2 7B, to check our estimate by a clock.
AS_TIMED = {"remat_policy": "minimal_with_context", "use_iota_embed": True, "scan_layers": False}
STOCHASTIC = {"weights": "stochastic"}
# Each with MaxText's settings, and the options of `use_mpjax`, or None to run without it.
CONTENDERS = {
    "own": (CUDNN, None),
    "own-tiled": (CUDNN | {"num_vocab_tiling": 8}, None),
    "own-as-timed": (CUDNN | AS_TIMED, None),
    "mpjax": (SETTINGS, {}),
    "mpjax-casts-kept": (SETTINGS | {"dtype": "bfloat16"}, {}),
    "stochastic": (SETTINGS, STOCHASTIC),
    # A step of the first is one batch. A step of the second is four, which it sums in bf16.
    "stochastic-accumulate": (SETTINGS, STOCHASTIC | {"accumulate": 4}),
    "stochastic-own-accumulation": (SETTINGS | {"gradient_accumulation_steps": 4}, STOCHASTIC),
}
# Each with its number of devices, the sequences for each device, and its usual contenders.
MODELS = {
    "qwen3-0.6b": (1, 4, ["own", "own-tiled", "mpjax", "mpjax-casts-kept"]),
    "llama3.1-8b": (1, 2, ["stochastic", "stochastic-accumulate", "stochastic-own-accumulation"]),
    "llama2-7b": (8, 2, ["own-as-timed"]),
}


def compiled_step(settings, count):
    """What MaxText's `train_compile` does, but for our description of the device."""
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train import train, train_compile
    from maxtext.utils import maxtext_utils, sharding

    config = pyconfig.initialize(command_line(**settings))
    jax.config.update("jax_default_prng_impl", config.prng_impl)
    shape = [count if axis == "fsdp" else 1 for axis in config.mesh_axes]
    devices = compilers.mesh_of("h100", count).devices
    mesh = jax.sharding.Mesh(devices.reshape(shape), config.mesh_axes)
    args, kwargs, of_state, _, graph = train_compile.get_shaped_inputs(mesh, config)
    of_params, of_state = sharding.maybe_update_params_sharding_with_opt(config, of_state)
    of_data = sharding.get_input_data_sharding(config, mesh)
    step, *signature = maxtext_utils.get_functional_train_with_signature(
        train.train_step, of_data, of_state, graph, config, of_params
    )
    rules = logical_axis_rules(config.logical_axis_rules)
    start = time.process_time()
    program = train_compile.jit_and_compile(step, args, kwargs, mesh, *signature, config, rules)
    return program, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target", choices=["h100"])
    parser.add_argument("--packages", required=True, metavar="DIR", help="where MaxText is")
    parser.add_argument("--model", default="qwen3-0.6b", choices=MODELS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for MaxText")
    parser.add_argument("--hlo", metavar="FILE", help="for the program; {} is the contender's name")
    args = parser.parse_args()
    devices, batch, usual = MODELS[args.model]
    jax.config.update("jax_num_cpu_devices", devices)  # from which MaxText works out the batch
    go_offline(args.packages)
    common = {
        "model_name": args.model,
        "hardware": "gpu",
        "per_device_batch_size": batch,
        "max_target_length": LENGTH,
        "enable_checkpointing": False,
        "run_name": "step",
        **({"base_num_decoder_layers": args.layers} if args.layers else {}),
    }
    for name in args.contenders or usual:
        settings, options = CONTENDERS[name]
        settings = common | settings | dict(each.split("=", 1) for each in args.set)
        with (
            contextlib.redirect_stdout(sys.stderr),  # MaxText prints
            tempfile.TemporaryDirectory() as directory,
            contextlib.nullcontext() if options is None else use_mpjax(**options),
        ):
            settings["base_output_directory"] = directory
            program, seconds = compiled_step(settings, devices)
        if args.hlo:
            pathlib.Path(args.hlo.replace("{}", name)).write_text(program.as_text())
        found = compilers.figures_of(args.target, program) | {"build_s": round(seconds, 1)}
        print(json.dumps({"model": args.model, "contender": name, **found}), flush=True)


if __name__ == "__main__":
    main()
