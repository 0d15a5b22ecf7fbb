"""The defenses of conf/defense, one module for each family."""
