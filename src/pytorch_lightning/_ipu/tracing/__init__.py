"""Runs a step's Python once for PopTorch, and keeps what the host needs in order to stand in for it later."""
