"""One handler for each job kind, and the registry that selects it."""
