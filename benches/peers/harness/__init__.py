"""The side-by-side benchmarks."""
