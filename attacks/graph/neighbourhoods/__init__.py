"""Stage 3: find the neighbourhoods that those nodes form."""
