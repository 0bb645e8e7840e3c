"""Programs on IPUs, and the weights that they hold. No other folder uses an executor."""
