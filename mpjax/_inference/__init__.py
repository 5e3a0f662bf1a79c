"""Computing once all that depends on the weights alone."""
