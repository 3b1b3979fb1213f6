"""Randomness that follows from a request's seed and a trajectory's lineage, never from batch order."""

import hashlib

import numpy as np


def derive(seed: int, *path: int | str) -> int:
    """An independent 64-bit seed for each path from `seed`."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *path)).encode(), digest_size=8).digest())


def uniform(seed: int, *path: int | str) -> float:
    return (derive(seed, *path) >> 11) / 2**53


def token_uniforms(seeds: np.ndarray, steps: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Two float32 numbers in [0, 1) for each (seed, step, position): entries of a SplitMix64 stream."""
    bits = seeds + (steps * 2**32 + positions).view(np.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    bits ^= bits >> 31
    return np.array([bits >> 40, bits & 0xFFFFFF], np.float32) * 2**-24
