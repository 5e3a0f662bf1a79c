"""Loss scaling as an optax transformation. Knows nothing of the engine."""
