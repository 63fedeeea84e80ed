apiVersion: 1
providers:
  - name: Halfstep
    type: file
    options: {path: /etc/grafana/dashboards}
