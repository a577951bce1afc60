"""Network architectures, independent of the noising process."""
