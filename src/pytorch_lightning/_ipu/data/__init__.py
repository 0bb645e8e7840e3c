"""From the batches of the user's loader to the tensors of one device call."""
