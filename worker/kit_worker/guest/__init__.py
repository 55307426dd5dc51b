"""Scripts that run inside sandboxes. They import only the standard library."""
