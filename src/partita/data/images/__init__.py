"""Image codecs and augmentation."""
