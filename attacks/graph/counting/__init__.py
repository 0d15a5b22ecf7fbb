"""Stage 4: count each neighbourhood."""
