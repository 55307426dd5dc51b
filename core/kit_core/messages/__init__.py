"""The sentences that users read, in Markdown for GitLab and in plain text for logs and terminals."""
