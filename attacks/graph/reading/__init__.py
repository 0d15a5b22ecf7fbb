"""Stage 1: read the model, and the spans of its gradient."""
