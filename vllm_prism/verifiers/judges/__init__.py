"""What scores answers outside the engine: the operator's function, or a model on another server."""
