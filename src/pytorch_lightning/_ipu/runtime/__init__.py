"""Programs on IPUs."""
