"""The Hydra config groups, installed as `privarena.conf`."""
