"""Language models in a run: their data, training, unlearning and extraction."""
