"""Small helpers that all the other folders use: options, trees, errors, signals and processes."""
