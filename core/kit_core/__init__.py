"""The rules, the store, the GitLab and git adapters, and the formats of a project's files."""
