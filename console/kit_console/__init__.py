"""The `kit` command line and the web console."""
