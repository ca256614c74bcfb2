"""Where the rows live. Solvers see only the interface in `base`."""
