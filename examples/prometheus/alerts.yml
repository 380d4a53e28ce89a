groups:
  - name: afterwork
    rules:
      - alert: AfterworkUnreachable
        expr: up{job="afterwork"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The exporter is down, or cannot read the queue's database.

      - alert: AfterworkNoWorkers
        expr: sum(afterwork_workers{role!="coordinator"}) == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No worker is running jobs.

      - alert: AfterworkQueueIsSlow
        expr: afterwork_queue_oldest_wait_seconds > 600 and afterwork_queue_paused == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A job in {{ $labels.queue }} has waited for {{ $value | humanizeDuration }}."

      - alert: AfterworkManyFailures
        expr: >
          sum by (queue) (rate(afterwork_attempts_total{outcome=~"failed|timed_out|lost"}[15m]))
          / sum by (queue) (rate(afterwork_attempts_total[15m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the attempts in {{ $labels.queue }} fail."

      - alert: AfterworkJobsWaitForAFailure
        expr: afterwork_awaited_failures > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Jobs wait for a job or batch that did not complete; `afterwork status` names it.

      - alert: AfterworkRetentionIsBehind
        expr: afterwork_retention_lag_seconds > 6 * 3600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.step }} step is {{ $value | humanizeDuration }} behind."

      - alert: AfterworkNoGoodPass
        # Three times the default check_interval.
        expr: time() - afterwork_last_good_pass_timestamp_seconds > 3 * 3600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: No retention pass has succeeded for three hours; `afterwork status` says why.
