"""Compares each target with JAX, on JAX's own test harnesses and on random programs."""
