"""All that a reviewer must read, beside the accountant, to believe the ε of `private_steps`. Start at step.py."""
