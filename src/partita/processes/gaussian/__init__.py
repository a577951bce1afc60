"""Gaussian diffusion and the kernels of DC-DPM."""
