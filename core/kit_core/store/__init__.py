"""SQL only. Each function takes a connection, so its caller decides what commits together."""
