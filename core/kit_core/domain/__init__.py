"""Value types. This package does no I/O and reads no settings."""
