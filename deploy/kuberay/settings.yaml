apiVersion: v1
kind: ConfigMap
metadata:
  name: kvcluster
data:
  kvcluster.toml: |
    memory_bytes = "16GiB"
    # Pools, and managers off the head, run only in this worker group. The autoscaler cannot remove their nodes.
    node_selector = { "ray.io/node-group" = "cache" }
    secret_file = "/etc/kvcluster/secret/secret"
    state_path = "/var/lib/kvcluster"
    metrics_port = 9479
    publisher_port = 9480
    pool_port = 9481
  # Runs at every start of the head, so a new head brings kvcluster back.
  # KubeRay sets RAY_ADDRESS, so `up` fails until Ray answers, and starts no Ray of its own.
  start.sh: |
    until kvcluster up --apply --config "$(dirname "$0")/kvcluster.toml"; do
      sleep 5
    done
