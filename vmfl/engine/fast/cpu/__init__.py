"""The accelerations for a CPU."""
