"""Everything that knows how Numba and LLVM are driven."""
