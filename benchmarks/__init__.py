"""The measurements in docs/measurements.md. Run `python -m benchmarks` for the list."""
