"""Elementwise ops, written out as values of the loop IR."""
