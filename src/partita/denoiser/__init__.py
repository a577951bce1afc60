"""The trained parts of a model, their configuration and their files."""
