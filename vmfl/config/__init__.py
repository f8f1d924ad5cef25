"""What users configure: the settings, how they are read from files, and how a sweep expands them."""
