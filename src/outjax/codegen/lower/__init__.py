"""From kernels and their schedules to the loop IR."""
