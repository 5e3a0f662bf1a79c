"""One module for each library, under that library's name. Each has a tuple `ADAPTERS`.

`_frameworks` imports one once the user has imported its library, and no sooner.
"""
