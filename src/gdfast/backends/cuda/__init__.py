"""Rows in a GPU's memory. Importing this package checks that numba-cuda can be used."""

from gdfast.backends.cuda.requirements import check_packages

check_packages()
