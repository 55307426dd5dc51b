"""Runs the stages of a flow. This package never calls GitLab or Postgres."""
