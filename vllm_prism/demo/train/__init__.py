"""The recipes of the toy models. They run from a clone, and are left out of the wheel."""
