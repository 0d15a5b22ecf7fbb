"""Synthetic tables: learn the columns and their bins, measure marginals, fit a mixture, and draw rows."""
