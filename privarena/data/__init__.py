"""Data sets, and their split into training, test and membership candidates."""
