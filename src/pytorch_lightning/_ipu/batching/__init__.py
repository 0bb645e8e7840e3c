"""Leads from the user's loaders to the batches that one process takes, and on to the inputs of a device call."""
