"""Handlers for the jobs that create, sync and split work items."""
