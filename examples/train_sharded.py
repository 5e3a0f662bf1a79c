"""The digits ResNet in fp16, with the batch and the parameters sharded over all devices.

On a machine without accelerators it simulates four. The train step is the single-device one.
"""

import digits
import jax
import numpy as np
import optax
from train_resnet import LinenRun

import mpjax


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))

    def shard(array):
        """Along the last axis, where the devices divide it."""
        is_divisible = np.ndim(array) > 1 and array.shape[-1] % mesh.size == 0
        spec = jax.P(*[None] * (array.ndim - 1), "data") if is_divisible else jax.P()
        return jax.device_put(array, jax.NamedSharding(mesh, spec))

    (x, y), (test_x, test_y) = digits.load()
    tx = mpjax.with_loss_scaling(optax.adamw(optax.cosine_decay_schedule(1e-2, 100)))
    run = LinenRun("mixed_float16", tx, x[:1])
    run.state = jax.tree.map(shard, run.state)
    for epoch in range(5):
        for step, (images, labels) in enumerate(digits.batches(x, y, seed=epoch)):
            if (epoch, step) == (2, 0):
                images[0] = np.inf  # only the first device sees this
            batch = jax.device_put((images, labels), jax.NamedSharding(mesh, jax.P("data")))
            loss = run.step(*batch).block_until_ready()
        print(f"epoch {epoch}  loss {loss:.3f}")

    metrics = mpjax.scaling_metrics(run.state)
    print(f"{mesh.size} devices, {metrics.skipped_steps} skipped, loss scale {metrics.scale:.0f}")
    print(f"accuracy: {(run.predict(test_x) == test_y).mean():.1%}")


if __name__ == "__main__":
    main()
