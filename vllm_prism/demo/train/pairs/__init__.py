"""How the pairs toy is trained."""
