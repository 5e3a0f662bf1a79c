"""The implementation of mpjax. Nothing here is public, and `docs/architecture.md` is its map."""
