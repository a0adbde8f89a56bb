"""`outjax.jit`: signatures, the route that each takes, and the C extension that calls it."""
