"""The loop IR in a language. Only these files know a spelling."""
