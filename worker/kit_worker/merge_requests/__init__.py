"""Reads a merge request, and applies to GitLab what its state requires. Only this package writes that state."""
