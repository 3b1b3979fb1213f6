"""A forward on a CPU: oneDNN does the matrix products, and numba fuses the work between them."""
