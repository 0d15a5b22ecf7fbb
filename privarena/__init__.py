"""The application: it pairs a defense with an attack on a data set, and reports the result."""
