# promtool test rules deploy/prometheus/alerts.test.yml
# Each value is one minute. "0+5x20" is 0, 5, ... 100, and "_" is a minute with no sample.
rule_files:
  - alerts.yml

tests:
  - name: one parked message fires, and the alert ends when no more follow
    interval: 1m
    input_series:
      - series: oncehop_deliveries_total{queue="billing",outcome="parked",reason="invalid"}
        values: 0x19 1x40
      - series: oncehop_deliveries_total{queue="billing",outcome="handled"}
        values: 0+100x60
    alert_rule_test:
      - { alertname: OncehopMessagesParked, eval_time: 19m }
      - alertname: OncehopMessagesParked
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, queue: billing, reason: invalid }
            exp_annotations: { summary: Messages of billing were parked as invalid. }
      - { alertname: OncehopMessagesParked, eval_time: 40m }

  - name: a message that was parked before the first scrape fires too
    interval: 1m
    input_series:
      - series: oncehop_deliveries_total{queue="billing",outcome="parked",reason="crashed"}
        values: _x20 1x40
      - series: oncehop_deliveries_total{queue="billing",outcome="parked",reason="invalid"}
        values: _x20 0x40
    alert_rule_test:
      - alertname: OncehopMessagesParked
        eval_time: 22m
        exp_alerts:
          - exp_labels: { severity: warning, queue: billing, reason: crashed }
            exp_annotations: { summary: Messages of billing were parked as crashed. }
      - { alertname: OncehopMessagesParked, eval_time: 40m }

  - name: many retries fire, and neither a few nor an idle queue does
    interval: 1m
    input_series:
      - series: oncehop_deliveries_total{queue="billing",outcome="retried"}
        values: 0+20x20
      - series: oncehop_handler_duration_seconds_count{queue="billing"}
        values: 0+100x20
      - series: oncehop_deliveries_total{queue="mail",outcome="retried"}
        values: 0+5x20
      - series: oncehop_handler_duration_seconds_count{queue="mail"}
        values: 0+100x20
      - series: oncehop_deliveries_total{queue="idle",outcome="retried"}
        values: 0x20
      - series: oncehop_handler_duration_seconds_count{queue="idle"}
        values: 0x20
    alert_rule_test:
      - { alertname: OncehopRetryRateHigh, eval_time: 9m }
      - alertname: OncehopRetryRateHigh
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, queue: billing }
            exp_annotations:
              summary: Over a tenth of the handler runs of billing fail and are retried.

  - name: a breaker that stays open fires, and a rate limit does not
    interval: 1m
    input_series:
      - series: oncehop_queue_state{instance="a",queue="billing",state="breaker-open"}
        values: 0 1x15
      - series: oncehop_queue_state{instance="b",queue="billing",state="breaker-open"}
        values: 0x16
      - series: oncehop_queue_state{instance="a",queue="mail",state="rate-limited"}
        values: 1x16
    alert_rule_test:
      - { alertname: OncehopQueueStopped, eval_time: 9m }
      - alertname: OncehopQueueStopped
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, queue: billing, state: breaker-open }
            exp_annotations: { summary: "billing starts next to no handlers: breaker-open." }

  - name: a long outage fires, and a short one does not
    interval: 1m
    input_series:
      - series: oncehop_consuming{instance="long",queue="billing"}
        values: 1 0x10
      - series: oncehop_consuming{instance="short",queue="billing"}
        values: 1x4 0x5
      - series: oncehop_store_up{instance="long"}
        values: 1 0x10
      - series: oncehop_store_up{instance="short"}
        values: 1 1 0 0 1x6
    alert_rule_test:
      - alertname: OncehopNotConsuming
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: critical, instance: long, queue: billing }
            exp_annotations: { summary: long is not consuming billing. Its /readyz says why. }
      - alertname: OncehopStoreUnavailable
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: long }
            exp_annotations: { summary: "long cannot use its store, and holds its messages." }

  - name: a lost lease fires, and a restart does not
    interval: 1m
    input_series:
      - series: oncehop_leases_lost_total{queue="billing"}
        values: 0x4 1x30
      - series: oncehop_leases_lost_total{queue="mail"}
        values: 3x3 0x30
    alert_rule_test:
      - alertname: OncehopLeasesLost
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, queue: billing }
            exp_annotations:
              summary: Handlers of billing lost their lease, so an effect may have repeated.
      - { alertname: OncehopLeasesLost, eval_time: 25m }

  - name: many old events fire, and a few do not
    interval: 1m
    input_series:
      - series: oncehop_event_age_seconds_bucket{queue="billing",le="900"}
        values: 0+80x20
      - series: oncehop_event_age_seconds_bucket{queue="billing",le="3600"}
        values: 0+80x20
      - series: oncehop_event_age_seconds_bucket{queue="billing",le="+Inf"}
        values: 0+100x20
      - series: oncehop_event_age_seconds_bucket{queue="mail",le="900"}
        values: 0+95x20
      - series: oncehop_event_age_seconds_bucket{queue="mail",le="3600"}
        values: 0+100x20
      - series: oncehop_event_age_seconds_bucket{queue="mail",le="+Inf"}
        values: 0+100x20
    alert_rule_test:
      - alertname: OncehopEventsOld
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, queue: billing }
            exp_annotations:
              summary: Over a tenth of the events of billing take over 15 minutes to be handled.

  - name: publishes that keep failing fire, as does a stuck outbox row, and one failure does not
    interval: 1m
    input_series:
      - series: oncehop_publishes_total{job="shop",outcome="unroutable"}
        values: 0+1x20
      - series: oncehop_outbox_failures_total{job="relay"}
        values: 0 1x3 2x3 3x3 4x3
      - series: oncehop_publishes_total{job="mail",outcome="unconfirmed"}
        values: 0 1x20
      - series: oncehop_publishes_total{job="mail",outcome="confirmed"}
        values: 0+100x20
    alert_rule_test:
      - alertname: OncehopPublishesFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: critical, job: shop }
            exp_annotations: { summary: Publishes of shop keep failing. }
          - exp_labels: { severity: critical, job: relay }
            exp_annotations: { summary: Publishes of relay keep failing. }

  - name: a worker that does not answer fires, and so does having none
    interval: 1m
    input_series:
      - series: up{job="oncehop",instance="a"}
        values: 1 0x4 stale
      - series: up{job="oncehop",instance="b"}
        values: 1x5 stale
    alert_rule_test:
      - { alertname: OncehopWorkerDown, eval_time: 2m }
      - alertname: OncehopWorkerDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, job: oncehop, instance: a }
            exp_annotations: { summary: "a is down, or cannot be scraped." }
      - alertname: OncehopWorkerDown
        eval_time: 9m
        exp_alerts:
          - exp_labels: { severity: critical, job: oncehop }
            exp_annotations: { summary: "Every worker is down, or cannot be scraped." }
