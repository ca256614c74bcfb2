"""The algorithms. They work through `backends.Rows`, wherever the rows live."""
