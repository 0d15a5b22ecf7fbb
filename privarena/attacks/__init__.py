"""The attacks of conf/attack: each poses its question, guesses, and is scored apart."""
