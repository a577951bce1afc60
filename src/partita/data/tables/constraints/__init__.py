"""Relations between the cells of a row, which hold in every sample."""
