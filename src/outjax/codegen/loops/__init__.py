"""The loop IR: typed scalar and vector values in structured control flow, in no language yet."""
