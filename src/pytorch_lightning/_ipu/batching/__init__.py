"""From loaders to the batches that one process takes."""
