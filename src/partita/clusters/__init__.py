"""Partitions of the data, and a Gaussian for each cluster."""
