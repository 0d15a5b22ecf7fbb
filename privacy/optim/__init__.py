"""The private optimizer, its noise, and the DiSK denoiser."""
