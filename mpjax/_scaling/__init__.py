"""The optax wrappers: loss scaling, master weights and compact state. None knows the engine."""
