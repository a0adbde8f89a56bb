"""`trace` and `export`: from a function to a file that has been checked against JAX."""
