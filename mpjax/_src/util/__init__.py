"""Tools that know nothing of policies: dtypes, pytrees, devices, text and Python objects."""
