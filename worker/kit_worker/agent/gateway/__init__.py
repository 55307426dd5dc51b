"""The proxy through which agent programs reach a model."""
