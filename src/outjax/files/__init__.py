"""What files of every format share: signatures, descriptions and storage. Imports no JAX."""
