"""Saving a tree and restoring it into a target."""

import orbax.checkpoint as ocp
from flax import serialization


def through_orbax(saved, target, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "state", target)


def through_msgpack(saved, target, _directory):
    return serialization.from_bytes(target, serialization.to_bytes(saved))
