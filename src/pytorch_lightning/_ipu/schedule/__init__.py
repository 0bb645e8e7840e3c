"""The queue of steps that wait for the device: how they share its calls, and how they get their values."""
