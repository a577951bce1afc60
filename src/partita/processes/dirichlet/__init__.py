"""Grouped Dirichlet diffusion."""
