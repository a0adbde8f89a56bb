"""What the loaders of all formats share."""
