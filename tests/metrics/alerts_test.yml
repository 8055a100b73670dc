# For `promtool test rules`. Each alert is quiet for a healthy series, and fires for a bad one.
rule_files:
  - ../../dashboards/prometheus/alerts.yml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kvcluster", instance="head:9479"}', values: "1x10 0x10"}
      - {series: 'kvcluster_leader{cluster_name="a", manager="manager-0"}', values: "1x4 0x15"}
      - {series: 'kvcluster_leader{cluster_name="a", manager="manager-1"}', values: "0x5 1x5 0x8"}
      - {series: 'kvcluster_epoch{cluster_name="a"}', values: "1x4 2 0 2 0 2 2 3 4 5 6 6x5"}
      - {series: 'kvcluster_manager_up{cluster_name="a", manager="manager-0"}', values: "1x4 0 1x4 0x10"}
      - {series: 'kvcluster_pool_state{cluster_name="a", node_id="n", state="absent"}', values: "0x4 1 0x4 1x10"}
      - {series: 'kvcluster_pool_state{cluster_name="a", node_id="m", state="serving"}', values: "1x20"}
    promql_expr_test:
      # A failover, restarts of the publisher and a pool that was away for a moment.
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[10m])', eval_time: 10m, exp_samples: []}
    alert_rule_test:
      - alertname: KVClusterMetricsDown
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvcluster, instance: "head:9479"}
            exp_annotations: {summary: "head:9479 does not answer, so no other alert can fire. Run `kvcluster status`."}
      - alertname: KVClusterNoLeader
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: critical, cluster_name: a}
            exp_annotations: {summary: "a has no leader, so every look-up misses."}
      - alertname: KVClusterLeaderFlapping
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_name: a}
            exp_annotations: {summary: "a has had more than 3 elections in 15 minutes."}
      - alertname: KVClusterManagerDown
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_name: a, manager: manager-0}
            exp_annotations: {summary: "manager-0 of a is down."}
      - alertname: KVClusterPoolAbsent
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_name: a, node_id: "n"}
            exp_annotations: {summary: "The pool on node n is absent, so its blocks miss."}

  - interval: 1m
    input_series:
      - {series: 'up{job="kvcluster", instance="head:9479"}', values: "1x90"}
      - {series: 'kvcluster_checksum_failures_total{cluster_name="a", instance_id="i"}', values: "0 1x19 1+1x70"}
      - {series: 'kvcluster_queries_total{cluster_name="a", instance_id="i"}', values: "0+100x90"}
      - {series: 'kvcluster_client_fallbacks_total{cluster_name="a", instance_id="i"}', values: "0+1x20 30+10x70"}
      - {series: 'kvcluster_writes_total{cluster_name="a", instance_id="i", outcome="finished"}', values: "0+9x90"}
      - {series: 'kvcluster_writes_total{cluster_name="a", instance_id="i", outcome="expired"}', values: "0x20 1+1x70"}
      - {series: 'kvcluster_events_total{cluster_name="a", outcome="published"}', values: "0+9x90"}
      - {series: 'kvcluster_events_total{cluster_name="a", outcome="dropped"}', values: "0x20 1+1x70"}
      - {series: 'kvcluster_sink_events_total{cluster_name="a", sink="optimizer", outcome="skipped"}', values: "0+9x90"}
      - {series: 'kvcluster_sink_events_total{cluster_name="a", sink="log", outcome="failed"}', values: "0x20 1+1x70"}
      - {series: 'kvcluster_live_hit_ratio{cluster_name="a", scale="1"}', values: "0.3x90"}
      - {series: 'kvcluster_live_hit_ratio{cluster_name="a", scale="2"}', values: "0.35x20 0.5x70"}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[20m])', eval_time: 20m, exp_samples: []}
    alert_rule_test:
      - alertname: KVClusterChecksumFailures
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_name: a, instance_id: i}
            exp_annotations: {summary: "Reads of i keep failing their checksums."}
      - alertname: KVClusterClientFallbacks
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_name: a, instance_id: i}
            exp_annotations: {summary: "Clients of i meet a fault on more than 5% of requests."}
      - alertname: KVClusterWritesExpiring
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_name: a, instance_id: i}
            exp_annotations: {summary: "Writes of i keep expiring unfinished."}
      - alertname: KVClusterEventsDropped
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_name: a}
            exp_annotations: {summary: "The publisher of a does not keep up, so events are dropped."}
      - alertname: KVClusterSinkLosingEvents
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, cluster_name: a, sink: log}
            exp_annotations: {summary: "The sink log is losing events."}
      - {alertname: KVClusterShortOfCapacity, eval_time: 70m, exp_alerts: []}
      - alertname: KVClusterShortOfCapacity
        eval_time: 85m
        exp_alerts:
          - exp_labels: {severity: info, cluster_name: a}
            exp_annotations: {summary: "Twice the capacity would add more than 10 points to the hit rate of a."}

  # The head of `a` is replaced at once, then goes for good, and later so does that of `b`.
  - interval: 1m
    input_series:
      - {series: 'up{job="kvcluster", instance="old"}', values: "1x4 stale"}
      - {series: 'kvcluster_epoch{job="kvcluster", instance="old", cluster_name="a"}', values: "1x4 stale"}
      - {series: 'up{job="kvcluster", instance="new"}', values: "_x6 1x4 stale"}
      - {series: 'kvcluster_epoch{job="kvcluster", instance="new", cluster_name="a"}', values: "_x6 1x4 stale"}
      - {series: 'up{job="kvcluster", instance="other"}', values: "1x20 stale"}
      - {series: 'kvcluster_epoch{job="kvcluster", instance="other", cluster_name="b"}', values: "1x20 stale"}
    promql_expr_test:
      - {expr: 'max_over_time(ALERTS{alertstate="firing"}[10m])', eval_time: 10m, exp_samples: []}
    alert_rule_test:
      - {alertname: KVClusterMetricsAbsent, eval_time: 20m, exp_alerts: []}
      - alertname: KVClusterHeadGone
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, cluster_name: a}
            exp_annotations: {summary: "The head of a is no target any more, so no other alert can fire for it."}
      - {alertname: KVClusterHeadGone, eval_time: 25m, exp_alerts: []}
      - alertname: KVClusterMetricsAbsent
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: kvcluster}
            exp_annotations:
              summary: "The job kvcluster has no target, so Ray's head may be gone, and no other alert can fire."
