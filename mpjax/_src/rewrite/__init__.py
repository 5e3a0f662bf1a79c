"""The machinery that applies passes to jaxprs. The passes themselves are elsewhere.

- `editor` runs a list of passes, and builds, checks and applies each one's changes.
- `eager` runs the result outside any transformation.
"""
