"""The only code, with `trainer.py`, that imports TRL or uses its internals. `facade.Backend` is the way in."""
