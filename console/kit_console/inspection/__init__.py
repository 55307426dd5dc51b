"""Implements the `kit` commands that inspect and control jobs, projects and watches through the database."""
