"""Helper processes and progress bars. Imports no JAX."""
