"""Sets up a project: writes and validates its repository's files, and connects it in GitLab."""
