"""GPU kernels, each beside the torch reference that defines it."""
