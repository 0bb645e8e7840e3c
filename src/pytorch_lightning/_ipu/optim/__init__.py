"""The device's twin of the user's optimizer."""
