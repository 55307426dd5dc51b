"""The GitLab adapter: API clients that return domain types, and the webhook parser."""
