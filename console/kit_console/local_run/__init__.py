"""`kit try`: the worker's flows and status rules on a local repository, with a terminal in place of GitLab."""
