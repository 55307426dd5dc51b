"""The sandbox backends. None imports another."""
