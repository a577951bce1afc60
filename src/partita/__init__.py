"""Few-step diffusion models for images and tables, with exact bounds and sums."""

import lazy_loader

# `__init__.pyi` lists the public API. Each name loads on first use, so `--help` need not wait.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
