"""The CUDA C++ kernels: their sources in csrc/, the compiler that builds them on first use, and their launchers."""
