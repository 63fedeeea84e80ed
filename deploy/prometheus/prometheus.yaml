global: {scrape_interval: 5s, evaluation_interval: 5s}
rule_files: [alerts.yaml]
scrape_configs:
  # One job for both daemons, since the dashboards and alerts take it to name a cluster.
  - job_name: halfstep
    static_configs:
      - targets: ["coordinator:7421", "workers:7430", "workers:7431"]
