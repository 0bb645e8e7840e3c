"""From a step's Python to a graph, and values back."""
