"""Simulated studies: the power and the error rates of a test, on samples with a planted effect."""
