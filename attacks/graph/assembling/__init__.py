"""Stage 5: join the counted neighbourhoods into a graph."""
