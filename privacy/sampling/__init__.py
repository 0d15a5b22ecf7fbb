"""Drawing batches as the accountant assumes, and knowing each one again when it reaches the model."""
