"""The tests run on the CPU, or on the back end that JAX_PLATFORMS names."""

import collections
import importlib.metadata
import os

import pytest

# All set before JAX starts. Callbacks, which audit uses, need a CPU beside any other device.
BACKEND = os.environ.get("JAX_PLATFORMS", "").partition(",")[0] or "cpu"
os.environ["JAX_PLATFORMS"] = ",".join(dict.fromkeys([BACKEND, "cpu"]))
FLAGS = []  # a device runs with XLA's defaults, as users' programs do
if BACKEND == "cpu":  # the oracle's DEFAULT_FLAGS undoes these for a sample of programs
    FLAGS += ["--xla_allow_excess_precision=false"]  # or XLA may drop the very rounding under test
    # The programs are tiny, and compiling them is the cost.
    FLAGS += ["--xla_force_host_platform_device_count=4", "--xla_backend_optimization_level=0"]
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        FLAGS += ["--xla_cpu_use_fusion_emitters=false"]  # twice as quick; later XLAs lack the flag
elif BACKEND == "tpu":
    # By default the fp32 references would run in bf16. "highest" would also stop all conversion.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "high"
else:
    # The references must not run in TF32, and processes share the GPU.
    os.environ |= {"NVIDIA_TF32_OVERRIDE": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])


def pytest_xdist_auto_num_workers():
    return 0 if BACKEND == "tpu" else 2  # only one process can hold a TPU


def pytest_report_header():
    return f"back end: {BACKEND}"


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    seen = collections.Counter()
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            if seen[item.function] % mark.args[0]:
                item.add_marker("slow")
            seen[item.function] += 1


def pytest_runtest_setup(item):
    if BACKEND != "cpu" and (mark := item.get_closest_marker("cpu_only")):
        pytest.skip(mark.args[0])


@pytest.fixture(params=["Linen", "NNX"])
def flavour(request):
    from support import models

    return getattr(models, request.param)
