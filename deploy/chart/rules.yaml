# Prometheus alerting rules. docs/monitoring.md explains each, and how to load them.
# Routers that share a namespace and a job count as one service. Requests that named no ladder are left out.
groups:
  - name: fallback-ladder
    rules:
      - alert: LadderDegradedTooLong
        expr: max by (namespace, job, ladder) (ladder_degraded_alert) == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.ladder }} has been degraded for longer than its max_degraded_seconds."
          description: "`ladder status` shows why each good rung is out."

      # A ladder with no max_degraded_seconds never raises the alert above.
      - alert: LadderDegraded
        expr: max by (namespace, job, ladder) (ladder_degraded_seconds) > 15 * 60
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.ladder }} has had no good rung up for {{ $value | humanizeDuration }}."
          description: "`ladder status` shows why each good rung is out."

      - alert: LadderSpilling
        expr: |
          sum by (namespace, job, ladder, rung) (rate(ladder_passed_total{reason="full"}[5m]))
            / ignoring (rung) group_left
          sum by (namespace, job, ladder) (rate(ladder_requests_total[5m]))
            > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.ladder }} find {{ $labels.rung }} full."
          description: "Add servers to the rung, or raise max_queue_seconds so that requests wait for it."

      - alert: LadderServingFromCache
        expr: |
          sum by (namespace, job, ladder) (rate(ladder_requests_total{outcome=~"cached|static"}[5m]))
            /
          sum by (namespace, job, ladder) (rate(ladder_requests_total[5m]))
            > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.ladder }} get a cached or static answer."
          description: "No model could take them. `ladder status` shows which rungs are down or full."

      - alert: LadderRefusingRequests
        expr: |
          sum by (namespace, job, ladder) (rate(ladder_requests_total{ladder!="none", outcome=~"refused|broken"}[5m]))
            /
          sum by (namespace, job, ladder) (rate(ladder_requests_total[5m]))
            > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.ladder }} are refused or cut short."
          description: "The router's log gives each rung's reason for every such request."

      # Every router sees the same falls, so this takes their maximum. `increase` extrapolates, hence 3.5 for four.
      - alert: LadderRungFlapping
        expr: max by (namespace, job, ladder, rung) (increase(ladder_transitions_total{to="down"}[15m])) > 3.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.ladder }}/{{ $labels.rung }} has fallen at least 4 times in 15 minutes."
          description: "`ladder drain {{ $labels.ladder }}/{{ $labels.rung }} --for 30m` rests it while you look."

      - alert: LadderFileRefused
        expr: min by (namespace, job) (ladder_config_valid) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The router refused its changed ladder file, and is using the last good one."
          description: "A restart would fail. `ladder status` shows the mistake."

      - alert: LadderMetricsAbsent
        expr: absent(ladder_config_valid)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No router is being scraped, so no other ladder alert can fire."
          description: "Check that the router is running, and that Prometheus can reach its /metrics."
