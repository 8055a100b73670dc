groups:
  - name: kvcluster
    rules:
      - alert: KVClusterMetricsDown
        expr: up{job="kvcluster"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so no other alert can fire. Run `kvcluster status`."
      - alert: KVClusterMetricsAbsent
        # A pod that is gone is no target any more, so it has no `up` to be 0.
        expr: absent(up{job="kvcluster"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The job kvcluster has no target, so Ray's head may be gone, and no other alert can fire."
      - alert: KVClusterHeadGone
        # absent() is silent for as long as the job has another cluster.
        expr: |
          group by (cluster_name, namespace) (last_over_time(kvcluster_epoch[1h]) unless on (job, instance) up)
            unless on (cluster_name, namespace) kvcluster_epoch
            and on () up{job="kvcluster"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The head of {{ $labels.cluster_name }} is no target any more, so no other alert can fire for it."
      - alert: KVClusterNoLeader
        expr: sum by (cluster_name) (kvcluster_leader) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster_name }} has no leader, so every look-up misses."
      - alert: KVClusterLeaderFlapping
        expr: changes(max by (cluster_name) (kvcluster_epoch > 0)[15m:15s]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster_name }} has had more than 3 elections in 15 minutes."
      - alert: KVClusterManagerDown
        expr: max by (cluster_name, manager) (kvcluster_manager_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.manager }} of {{ $labels.cluster_name }} is down."
      - alert: KVClusterPoolAbsent
        expr: max by (cluster_name, node_id) (kvcluster_pool_state{state="absent"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The pool on node {{ $labels.node_id }} is absent, so its blocks miss."
      - alert: KVClusterChecksumFailures
        expr: sum by (cluster_name, instance_id) (rate(kvcluster_checksum_failures_total[5m])) > 0
        # One can come from a block that was evicted during its read.
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Reads of {{ $labels.instance_id }} keep failing their checksums."
      - alert: KVClusterClientFallbacks
        expr: |
          sum by (cluster_name, instance_id) (rate(kvcluster_client_fallbacks_total[5m]))
            > 0.05 * sum by (cluster_name, instance_id) (rate(kvcluster_queries_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients of {{ $labels.instance_id }} meet a fault on more than 5% of requests."
      - alert: KVClusterWritesExpiring
        expr: sum by (cluster_name, instance_id) (rate(kvcluster_writes_total{outcome="expired"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Writes of {{ $labels.instance_id }} keep expiring unfinished."
      - alert: KVClusterEventsDropped
        expr: sum by (cluster_name) (rate(kvcluster_events_total{outcome="dropped"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The publisher of {{ $labels.cluster_name }} does not keep up, so events are dropped."
      - alert: KVClusterSinkLosingEvents
        expr: sum by (cluster_name, sink) (rate(kvcluster_sink_events_total{outcome=~"dropped|failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The sink {{ $labels.sink }} is losing events."
      - alert: KVClusterShortOfCapacity
        expr: |
          max by (cluster_name) (kvcluster_live_hit_ratio{scale="2"})
            - max by (cluster_name) (kvcluster_live_hit_ratio{scale="1"}) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Twice the capacity would add more than 10 points to the hit rate of {{ $labels.cluster_name }}."
