"""From a graph to forms that PopTorch gets right."""
