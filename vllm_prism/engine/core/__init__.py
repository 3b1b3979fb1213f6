"""The scheduler: which searches run in a step, and the KV pages that each holds."""
