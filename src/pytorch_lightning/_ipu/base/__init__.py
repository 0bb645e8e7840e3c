"""The words that all the rest shares."""
