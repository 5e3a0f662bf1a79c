"""The only place for private names of JAX and the frameworks, and for version differences."""
