"""Stage 2: find the nodes' features."""
