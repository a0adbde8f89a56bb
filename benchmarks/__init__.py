"""Benchmarks. Their processes, and those that they start, send no telemetry."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
