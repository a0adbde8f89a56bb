"""`outjax.load`, the function that it gives, and what the loaders of all formats share."""
