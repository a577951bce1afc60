"""From a denoiser and the user's options to samples."""
