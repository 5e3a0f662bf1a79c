"""Cases for every stock layer and function, and the ways in which each is run."""
