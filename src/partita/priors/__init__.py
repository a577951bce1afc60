"""The joint distribution of clusters and classes, given what is observed."""
