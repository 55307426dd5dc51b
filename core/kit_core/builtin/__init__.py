"""The built-in roles and flows."""
