"""Per-process Prometheus metrics. They are served on a separate port, never on the webhook's."""

from prometheus_client import Counter, Gauge, Histogram

DELIVERIES = Counter("kit_deliveries", "Webhook deliveries, by outcome.", ["outcome"])
JOB_SECONDS = Histogram(
    "kit_job_seconds",
    "Duration of job attempts, by the job's resulting state.",
    ["role", "flow", "outcome"],
    buckets=(1, 5, 15, 60, 180, 600, 1800, 3600),
)
GITLAB_RATE_LIMIT_REMAINING = Gauge(
    "kit_gitlab_rate_limit_remaining", "Requests left in GitLab's rate limit window; NaN until GitLab reports one."
)
GITLAB_RATE_LIMIT_REMAINING.set(float("nan"))
