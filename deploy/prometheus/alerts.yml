# docs/operations.md has a section for each alert. The thresholds suit the default retry schedule.
groups:
  - name: oncehop
    rules:
      - alert: OncehopMessagesParked
        # The second half catches a worker that parks before its first scrape, as after a crash.
        expr: |
          sum by (queue, reason) (
            increase(oncehop_deliveries_total{outcome="parked"}[15m]) > 0
            or
            oncehop_deliveries_total{outcome="parked"} > 0
              unless last_over_time(oncehop_deliveries_total{outcome="parked"}[1h] offset 15m)
          )
        labels:
          severity: warning
        annotations:
          summary: Messages of {{ $labels.queue }} were parked as {{ $labels.reason }}.

      - alert: OncehopRetryRateHigh
        expr: |
          sum by (queue) (rate(oncehop_deliveries_total{outcome="retried"}[5m]))
            / sum by (queue) (rate(oncehop_handler_duration_seconds_count[5m]))
            > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over a tenth of the handler runs of {{ $labels.queue }} fail and are retried.

      - alert: OncehopNotConsuming
        expr: oncehop_consuming == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is not consuming {{ $labels.queue }}. Its /readyz says why."

      - alert: OncehopQueueStopped
        expr: |
          max by (queue, state) (
            oncehop_queue_state{state="breaker-open"} or oncehop_queue_state{state="retry-later"}
          ) == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.queue }} starts next to no handlers: {{ $labels.state }}."

      - alert: OncehopStoreUnavailable
        expr: oncehop_store_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot use its store, and holds its messages."

      - alert: OncehopLeasesLost
        expr: sum by (queue) (increase(oncehop_leases_lost_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Handlers of {{ $labels.queue }} lost their lease, so an effect may have repeated.

      - alert: OncehopEventsOld
        # An event that needs every default retry is handled after about 11 minutes.
        expr: |
          histogram_quantile(0.9, sum by (queue, le) (rate(oncehop_event_age_seconds_bucket[5m])))
            > 900
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over a tenth of the events of {{ $labels.queue }} take over 15 minutes to be handled.

      - alert: OncehopPublishesFailing
        # An outbox row that keeps failing is tried about every four minutes. One bad moment does
        # not last through `for`. The outbox's own count covers a relay that runs with no worker.
        expr: |
          sum by (job) (rate(oncehop_publishes_total{outcome!="confirmed"}[5m])) > 0
          or
          sum by (job) (rate(oncehop_outbox_failures_total[5m])) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Publishes of {{ $labels.job }} keep failing.

      - alert: OncehopWorkerDown
        # Name your scrape job oncehop, or change it here. A pod that is gone is not down but absent.
        expr: up{job="oncehop"} == 0 or absent(up{job="oncehop"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: '{{ or $labels.instance "Every worker" }} is down, or cannot be scraped.'
