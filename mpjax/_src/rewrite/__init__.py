"""The machinery that applies passes to jaxprs. The passes themselves are elsewhere.

- `editor` runs a list of passes, and builds, applies and partly checks their changes.
- `eager` runs the result outside any transformation.
"""
