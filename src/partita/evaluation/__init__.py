"""Metrics, figures and reports that compare synthetic data with real data."""
