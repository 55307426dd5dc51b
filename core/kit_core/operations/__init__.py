"""Transactions that users request, each recorded with its actor."""
