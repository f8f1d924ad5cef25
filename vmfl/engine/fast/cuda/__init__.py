"""The accelerations for a CUDA device."""
