"""The tasks that workers run at intervals. They only enqueue jobs."""
