"""One round of federated learning, and the runs and tasks that it works on."""
