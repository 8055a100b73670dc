"""The cluster's metrics, as Prometheus scrapes them."""
