"""Raw data, its readers and writers, and the codecs between it and tensors."""
