"""The compiled kernels for CPUs. Their results do not depend on the number of threads."""
