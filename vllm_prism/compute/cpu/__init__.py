"""A CPU's attention, and the work between its layers' matrix products, as numba kernels."""
