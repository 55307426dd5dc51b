"""Handlers for the jobs that start without a user: docs, healing, proposals, schedules and watches."""
