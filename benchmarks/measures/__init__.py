"""Each module has a `measure(quick)` that yields its results."""
