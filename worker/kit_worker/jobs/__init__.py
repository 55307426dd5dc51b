"""What handlers share: a job's context, steps and effects, admission, authorization, and the running of flows."""
