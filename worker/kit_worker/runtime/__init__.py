"""Claims jobs, renews their leases and schedules periodic tasks. It knows no job kind."""
