"""Denoising trajectories, on plain data: what to compute, what to commit and when to stop."""
