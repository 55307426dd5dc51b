"""The public HTTP server, which receives GitLab's webhooks and the sync requests of CI jobs."""
