"""Per-example gradient norms and clipped sums, from one backward pass. See docs/architecture.md."""
