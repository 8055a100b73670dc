# For the Prometheus Operator. The head answers for every manager, pool and client.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvcluster
spec:
  selector:
    matchLabels:
      ray.io/cluster: llm
      ray.io/node-type: head
  podMetricsEndpoints:
    - port: kv-metrics
      interval: 15s
      # With teams, groups and instances show under aliases until the scrape has the cluster's token:
      # authorization: { credentials: { name: kvcluster-metrics, key: token } }
      relabelings:
        # The alerts look for this job.
        - { action: replace, targetLabel: job, replacement: kvcluster }
