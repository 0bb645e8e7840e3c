"""Lightning's side."""
