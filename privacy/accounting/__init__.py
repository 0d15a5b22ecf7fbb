"""What ran, what it cost in privacy, and the statement of both. Nothing here needs torch."""
