"""The SavedModel format, and TensorFlow graphs in both directions."""
