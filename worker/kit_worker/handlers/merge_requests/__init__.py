"""Handlers for the jobs of merge requests."""
