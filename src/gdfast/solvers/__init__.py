"""The algorithms. They work through `backends.base.Rows`, wherever the rows live."""
