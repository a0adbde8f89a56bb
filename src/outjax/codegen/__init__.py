"""Native calls: loop code generation, and the dispatcher behind `outjax.jit`."""
