"""The outputs. `protocol` says what a target is, and `registry` lists them."""
