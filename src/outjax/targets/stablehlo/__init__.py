"""Serialised `jax.export` artifacts, which outjax reads and does not write."""
