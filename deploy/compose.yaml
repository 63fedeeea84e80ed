# Two CPU workers with Prometheus and Grafana, for one person's machine. It has no TLS and no tokens,
# so its ports are published on loopback only.
#   docker compose -f deploy/compose.yaml up --build
name: halfstep

x-halfstep: &halfstep
  image: halfstep:cpu
  restart: unless-stopped

services:
  coordinator:
    <<: *halfstep
    build: {context: .., dockerfile: deploy/Dockerfile}
    command:
      [halfstep-coordinator, "--listen=0.0.0.0:7420", "--metrics=0.0.0.0:7421", --insecure,
       "--web=0.0.0.0:7422", --state-dir=/var/lib/halfstep, --volume=/data, --data-root=/data]
    ports: ["127.0.0.1:7420:7420", "127.0.0.1:7422:7422"]
    volumes: ["data:/data", "state:/var/lib/halfstep"]

  workers:
    <<: *halfstep
    pull_policy: never
    command:
      [halfstep-worker, "--coordinator=coordinator:7420", "--metrics=0.0.0.0:7430", --device=cpu,
       --processes=2, --name=worker]
    depends_on: [coordinator]
    stop_grace_period: 2m
    volumes: ["data:/data"]

  prometheus:
    image: prom/prometheus:v2.53.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./helm/halfstep/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/halfstep-job.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./helm/halfstep/files/dashboards:/etc/grafana/dashboards:ro

volumes:
  data:
  state:
