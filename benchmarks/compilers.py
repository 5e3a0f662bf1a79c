"""Compiling for an NVIDIA GPU or a TPU v5e without having one, and reading the result."""

import hlo
import jax
from jax.experimental import topologies

H100 = """
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3" cuda_compute_capability { major: 9 }
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  reserved_shared_memory_per_block: 1024 max_blocks_per_multiprocessor: 32
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 mem_clock_ghz: 2.619
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84929347584
  dnn_version: "9.23.2" driver_version: "13.0.0" runtime_version: "13.0.0"
  compile_time_toolkit_version: "13.0.0"
}
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 23 } runtime_version { major: 13 }
"""
# Each with its name, its compute capability, and the bytes of shared memory that a block may have.
OTHER_GPUS = {
    "a100": ("NVIDIA A100-SXM4-80GB", "major: 8", 166912),
    "l4": ("NVIDIA L4", "major: 8 minor: 9", 101376),
    "b200": ("NVIDIA B200", "major: 10", 232448),
    "rtx5090": ("NVIDIA GeForce RTX 5090", "major: 12", 101376),
}


def _description(gpu):
    """The H100's, with what decides which kernels compile. Its speeds are left as they are."""
    if gpu == "h100":
        return H100
    name, capability, shared = OTHER_GPUS[gpu]
    text = H100.replace("NVIDIA H100 80GB HBM3", name)
    text = text.replace("capability { major: 9 }", f"capability {{ {capability} }}")
    return text.replace("232448", str(shared)).replace("233472", str(shared + 1024))


def mesh_of(target, count):
    if target != "v5e":
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=_description(target), topology=f"1x1x{count}"
        )
    else:
        topology = topologies.get_topology_desc("v5e:2x2", "tpu")
    return jax.sharding.Mesh(topology.devices[:count], ("chips",))


def compiled(target, fn, *args):
    sharding = jax.NamedSharding(mesh_of(target, 1), jax.P())
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    return fn.lower(*args).compile()


def fully_sharded(target, count, contender, x, y):
    """The step on `count` devices, with that many times the batch, and its state divided."""
    mesh = mesh_of(target, count)

    def placed(leaf, shape, axis):
        spec = jax.P() if axis is None else jax.P(*[None] * axis, "chips")
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=jax.NamedSharding(mesh, spec))

    def as_state(leaf):
        is_large = leaf.ndim > 1 and leaf.shape[-2] >= 1024
        return placed(leaf, leaf.shape, leaf.ndim - 2 if is_large else None)

    x, y = (placed(each, (count * each.shape[0], *each.shape[1:]), 0) for each in (x, y))
    state = jax.tree.map(as_state, jax.eval_shape(contender.init, x))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, state), None
    step = jax.jit(contender.step.__wrapped__, donate_argnums=0, out_shardings=shardings)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return step.lower(state, x, y).compile()


def figures(target, fn, *args):
    return figures_of(target, compiled(target, fn, *args))


def figures_of(target, program):
    """Temporary memory, peak memory with the arguments, and traffic; for an H100, time too."""
    memory = program.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    found = {
        "temp_MiB": round(memory.temp_size_in_bytes / 2**20),
        "peak_MiB": round((memory.temp_size_in_bytes + held) / 2**20),
    }
    if target == "v5e":
        return {
            **found,
            "traffic_GiB": round(program.cost_analysis()["bytes accessed"] / 2**30, 2),
        }
    text = program.as_text()
    total = hlo.totals(text)
    if " conditional(" in text:
        others = (hlo.totals(text, branch=n)["seconds"] for n in (1, 2))
        found["other_branches_ms"] = [round(1e3 * seconds, 2) for seconds in others]
    if total["sent"]:
        found["sent_GiB"] = round(total["sent"] / 2**30, 2)
        found["waiting_ms"] = round(1e3 * total["waiting"], 2)
    return {
        **found,
        "traffic_GiB": round(total["bytes"] / 2**30, 2),
        "roofline_ms": round(1e3 * total["seconds"], 2),
        "TFLOP": {key[6:]: round(n / 1e12, 2) for key, n in total.items() if "flops" in key},
    }
