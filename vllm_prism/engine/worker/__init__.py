"""The worker and its runner, which compute a step and keep no request state."""
