"""`kit demo`: the real acceptor, worker and sandbox against a simulated GitLab."""
