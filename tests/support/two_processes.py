"""One of two processes that train together over loopback. Arguments: port, process number."""

import functools
import sys

import jax
import numpy as np
from jax._src.lib import _jax


def main(port, process):
    # JAX has no setting for the address that its collectives listen on.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    import mpjax
    from support.helpers import relative_error
    from support.training import X, Y, new_state, train_step

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))

    def spread(array, spec):
        array = np.asarray(array)
        return jax.make_array_from_callback(
            array.shape, jax.NamedSharding(mesh, spec), array.__getitem__
        )

    alone, step = new_state(), jax.jit(train_step)
    state = jax.tree.map(lambda leaf: spread(leaf, jax.P()), alone)
    _, expected, _ = step(alone, X, Y)
    for n, x in enumerate([X, X.at[-1].set(np.inf), X]):  # only the second process has the fault
        state, grads, _ = step(state, spread(x, jax.P("data")), spread(Y, jax.P("data")))
        assert n or relative_error(grads, expected) < 1e-3
    metrics = mpjax.scaling_metrics(state)
    total = sum(np.asarray(leaf).sum() for leaf in jax.tree.leaves(state.params))
    assert np.isfinite(total)
    counts = f"applied {metrics.applied_steps}, skipped {metrics.skipped_steps}"
    print(f"{counts}, scale {metrics.scale:.0f}, parameters {total!r}")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
