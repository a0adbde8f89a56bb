"""The rest of JAX, written once in JAX for every target. Importing a module registers it."""
