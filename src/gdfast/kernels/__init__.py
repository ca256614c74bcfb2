"""The compiled loops. They trust their arguments: back ends check and lay out everything first."""
