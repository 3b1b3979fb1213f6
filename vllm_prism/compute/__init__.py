"""Paged attention and logit reduction. They need no vLLM, and so can be tested and timed without it."""
