"""Compiling for an H100 or a TPU v5e without having one, and reading the result."""

import math
import re

import jax
from jax.experimental import topologies

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 cuda_compute_capability { major: 9 }
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84929347584
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 } runtime_version { major: 13 }
"""
FREE_OPS = {"parameter", "get-tuple-element", "tuple", "bitcast", "constant", "opt-barrier"}


def kernel_traffic(hlo, start="\nENTRY", layers=None):
    """Bytes read and written, summed over the kernels.

    A loop's body counts once for each turn, and touches one layer of each stacked array.
    """
    sizes, total = {}, 0
    for line in hlo[hlo.index(start) :].partition("\n}")[0].splitlines():
        found = re.match(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)", line)
        if not found:
            continue
        name, types, op, operands = found.groups()
        sizes[name] = sum(
            math.prod(int(n) for n in dims.removeprefix(f"{layers},").split(",") if n)
            * int(bits or 8)
            // 8
            for kind, bits, dims in re.findall(r"([a-z]+)(\d*)\w*\[([\d,]*)\]", types)
            if (kind, bits) != ("s", "8")  # library scratch space
        )
        if op == "while":
            body = re.search(r"body=(%[\w.-]+)", line)[1]
            turns = int(re.search(r'"known_trip_count":{"n":"(\d+)"', line)[1])
            total += turns * kernel_traffic(hlo, f"\n{body} ", turns)
        elif op not in FREE_OPS:
            total += sizes[name] + sum(sizes.get(o, 0) for o in re.findall(r"%[\w.-]+", operands))
    return total


def library_operand_dtypes(hlo):
    """The dtypes of the two multiplied operands, over all cuBLAS and cuDNN calls."""
    dtypes = dict(re.findall(r"(%\S+) = (\w+)\[", hlo))
    calls = re.findall(r'custom-call\((%[\w.-]+), (%[\w.-]+).*?target="__cu(?:blas|dnn)', hlo)
    return sorted({dtypes[operand] for call in calls for operand in call})


def figures(target, fn, *args):
    """Peak temporary memory and memory traffic of the jitted `fn`."""
    if target == "h100":
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=H100, topology="1x1x1"
        )
    else:
        topology = topologies.get_topology_desc("v5e:2x2", "tpu")
    sharding = jax.NamedSharding(jax.sharding.Mesh(topology.devices[:1], ("chip",)), jax.P())
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    compiled = fn.lower(*args).compile()
    found = {"temp_MiB": round(compiled.memory_analysis().temp_size_in_bytes / 2**20)}
    if target == "v5e":
        return {
            **found,
            "traffic_GiB": round(compiled.cost_analysis()["bytes accessed"] / 2**30, 2),
        }
    hlo = compiled.as_text()
    traffic = round(kernel_traffic(hlo) / 2**30, 2)
    return {**found, "traffic_GiB": traffic, "library_operands": library_operand_dtypes(hlo)}
