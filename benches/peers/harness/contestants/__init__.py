"""The peers that run in Python. Each module has `prepare(workload) -> Variants`."""
