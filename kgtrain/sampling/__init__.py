"""Edge partitions, and the samplers that draw batches from them."""
