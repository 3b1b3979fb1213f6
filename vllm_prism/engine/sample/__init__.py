"""From hidden states to samples and confidences: in torch, and by a GPU's kernel."""
