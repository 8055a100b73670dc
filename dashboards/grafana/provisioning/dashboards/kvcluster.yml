apiVersion: 1
providers:
  - name: kvcluster
    folder: kvcluster
    type: file
    options:
      # Where Grafana sees the folder grafana/dashboards.
      path: /var/lib/grafana/dashboards/kvcluster
