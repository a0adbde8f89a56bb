"""The C format: a source file and its header, which need no runtime."""
