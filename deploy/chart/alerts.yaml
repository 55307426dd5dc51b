# Prometheus rules. The chart installs them, and any Prometheus can load this file as it is.
groups:
  - name: kit-agency
    rules:
      - alert: KitIsSilent
        expr: absent(kit_database_up)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Kit Agency process answers a scrape.
      - alert: KitDatabaseDown
        expr: max by (namespace) (kit_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Kit Agency cannot reach Postgres, so webhooks are refused and no job runs.
      - alert: KitNoWorker
        expr: max by (namespace) (kit_workers_alive) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is running. Jobs are kept and wait.
      - alert: KitDeliveriesRefused
        expr: sum by (namespace, outcome) (increase(kit_deliveries_total{outcome!~"queued|ignored|duplicate"}[10m])) > 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Webhooks are being turned away ({{ $labels.outcome }}). GitLab disables a hook that keeps failing."
      - alert: KitQueueIsSlow
        expr: max by (namespace) (kit_queue_age_seconds) > 900
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A job has waited {{ $value | humanizeDuration }} for a free worker. Add workers."
      - alert: KitJobsFail
        expr: sum by (namespace) (increase(kit_job_seconds_count{outcome="failed"}[1h])) > 3
        labels: {severity: warning}
        annotations:
          summary: Several jobs gave up in the last hour. Their merge requests say why.
      - alert: KitDutiesFail
        expr: max by (namespace) (kit_duties_failing) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A periodic duty, such as the sweep, keeps failing. An expired GitLab token is a usual cause.
      - alert: KitGitLabRateLimit
        expr: min by (namespace) (kit_gitlab_rate_limit_remaining) < 50
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The bot is close to GitLab's rate limit, so jobs will wait.
      - alert: KitSpendIsHigh
        # Four fifths of the default for KIT_BUDGET_INSTALLATION_DAY_USD.
        expr: max by (namespace) (kit_spend_day_usd) > 240
        labels: {severity: warning}
        annotations:
          summary: "Models cost ${{ $value | humanize }} in the last 24 hours."
