"""Noising processes, their losses and their reverse kernels."""
