"""Graph rewrites shared by every target."""
