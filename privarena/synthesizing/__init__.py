"""The work of `privarena synthesize`: its folder, its generator, and users' tables and images."""
