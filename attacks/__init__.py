"""Attacks on what a defense releases. Each gets the release and stated side knowledge, never the truth."""
