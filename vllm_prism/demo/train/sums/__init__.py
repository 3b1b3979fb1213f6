"""How the sums toy is trained."""
