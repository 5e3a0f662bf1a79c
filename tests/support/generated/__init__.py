"""Random programs, built from the parts of real models."""
