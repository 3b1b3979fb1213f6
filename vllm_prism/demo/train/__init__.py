"""The recipe of the demo model. It runs from a clone, and is left out of the wheel."""
