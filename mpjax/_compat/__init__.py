"""The only place for private JAX or Flax names and for differences between their versions."""
