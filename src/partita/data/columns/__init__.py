"""Column types, one in each module. `registry.py` lists them and `base.py` has their interface."""
