# For `promtool test rules`. Each alert fires for job-1, and stays quiet for the near misses.
rule_files: [../../deploy/helm/halfstep/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'halfstep_loss_scale_max{job="h", job_id="job-1", job_name="a"}', values: 65536x5 4x20}
      - {series: 'halfstep_loss_scale_min{job="h", job_id="job-1", job_name="a"}', values: 65536x3 4x22}
      - {series: 'halfstep_faults_total{job="h", job_id="job-1", job_name="a", cause="gradient_overflow"}', values: 0x3 14x22}
      # A policy that starts at 2^32.
      - {series: 'halfstep_loss_scale_max{job="h", job_id="job-2"}', values: 4294967296x25}
      - {series: 'halfstep_loss_scale_min{job="h", job_id="job-2"}', values: 65536x25}
      - {series: 'halfstep_faults_total{job="h", job_id="job-2", cause="gradient_overflow"}', values: 16x25}
      # A change to bf16.
      - {series: 'halfstep_loss_scale_max{job="h", job_id="job-3"}', values: 65536x25}
      - {series: 'halfstep_loss_scale_min{job="h", job_id="job-3"}', values: 1x25}
      - {series: 'halfstep_faults_total{job="h", job_id="job-3", cause="gradient_overflow"}', values: 0x25}
    alert_rule_test:
      - {eval_time: 2m, alertname: HalfstepLossScaleCollapsing, exp_alerts: []}
      - eval_time: 5m
        alertname: HalfstepLossScaleCollapsing
        exp_alerts:
          - exp_labels: {severity: critical, job: h, job_id: job-1, job_name: a}
            exp_annotations:
              summary: The loss scale of job-1 (a) has fallen to 4
              explain: halfstep explain job-1
              runbook: docs/monitoring.md#halfsteplossscalecollapsing
      - {eval_time: 24m, alertname: HalfstepLossScaleCollapsing, exp_alerts: []}

  - interval: 1m
    input_series:
      - {series: 'halfstep_job_state{job="h", job_id="job-1", state="running"}', values: 1x130}
      - {series: 'halfstep_job_state{job="h", job_id="job-2", state="paused"}', values: 1x130}
      - {series: 'halfstep_job_state{job="h", job_id="job-3", state="running"}', values: 1x130}
      - {series: 'halfstep_underflow_ratio{job="h", job_id="job-1"}', values: 0.02x130}
      - {series: 'halfstep_underflow_ratio{job="h", job_id="job-2"}', values: 0.02x130}
      - {series: 'halfstep_underflow_ratio{job="h", job_id="job-3"}', values: 0.001x130}
      - {series: 'halfstep_applied_seconds_total{job="h", job_id="job-1"}', values: 0+60x100 6000x30}
      - {series: 'halfstep_applied_seconds_total{job="h", job_id="job-2"}', values: 60x130}
      - {series: 'halfstep_applied_seconds_total{job="h", job_id="job-3"}', values: 0+60x130}
      - {series: 'halfstep_checkpoint_timestamp_seconds{job="h", job_id="job-1"}', values: 0x130}
      - {series: 'halfstep_checkpoint_timestamp_seconds{job="h", job_id="job-2"}', values: 0x130}
      - {series: 'halfstep_checkpoint_timestamp_seconds{job="h", job_id="job-3"}', values: 0+60x130}
      - {series: 'halfstep_checkpoint_failures_total{job="h", job_id="job-3"}', values: 0x20 1x110}
      - {series: 'halfstep_faults_total{job="h", job_id="job-1", cause="forward_nan"}', values: 0x125 1x5}
      - {series: 'halfstep_faults_total{job="h", job_id="job-3", cause="gradient_overflow"}', values: 0+1x130}
      - {series: 'halfstep_divergences_total{job="h", job_id="job-1"}', values: 0x125 1x5}
      - {series: 'halfstep_joins_total{job="h", worker="flaky"}', values: 1+1x130}
      - {series: 'halfstep_joins_total{job="h", worker="steady"}', values: 1x125 2x5}
      - {series: 'halfstep_job_state{job="h", job_id="job-4", state="failed"}', values: 1x130}
      - {series: 'halfstep_queue_wait_seconds{job="h"}', values: 0x130}
      - {series: 'halfstep_queue_wait_seconds{job="gone"}', values: 0x100}
    promql_expr_test:
      - expr: count by (alertname, job, job_id, worker) (ALERTS{alertstate="firing"})
        eval_time: 130m
        exp_samples:
          - {labels: '{alertname="HalfstepHighUnderflow", job="h", job_id="job-1"}', value: 1}
          - {labels: '{alertname="HalfstepForwardFaults", job="h", job_id="job-1"}', value: 1}
          - {labels: '{alertname="HalfstepJobStalled", job="h", job_id="job-1"}', value: 1}
          - {labels: '{alertname="HalfstepCheckpointStale", job="h", job_id="job-1"}', value: 1}
          - {labels: '{alertname="HalfstepReplicasDiverged", job="h", job_id="job-1"}', value: 1}
          - {labels: '{alertname="HalfstepWorkerFlapping", job="h", worker="flaky"}', value: 1}
          - {labels: '{alertname="HalfstepJobFailed", job="h", job_id="job-4"}', value: 1}
          - {labels: '{alertname="HalfstepCoordinatorDown", job="gone"}', value: 1}
      - expr: count by (job_id) (ALERTS{alertname="HalfstepCheckpointStale", alertstate="firing"})
        eval_time: 30m
        exp_samples: [{labels: '{job_id="job-3"}', value: 1}]

  - interval: 1m
    input_series: []
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{alertname="HalfstepCoordinatorDown"}', value: 1}]

  - interval: 1m
    input_series:
      - {series: 'halfstep_diverging{job="h", job_id="job-1", job_name="a"}', values: 0x10 1x20}
      - {series: 'halfstep_miscalculations_total{job="h", job_id="job-1", job_name="a"}', values: 0x10 1x20}
      - {series: 'halfstep_slow_workers{job="h", job_id="job-1", job_name="a"}', values: 1x30}
      # One that was replaced in time.
      - {series: 'halfstep_slow_workers{job="h", job_id="job-2"}', values: 0x10 1x5 0x14}
    alert_rule_test:
      - {eval_time: 5m, alertname: HalfstepLossDiverging, exp_alerts: []}
      - eval_time: 25m
        alertname: HalfstepLossDiverging
        exp_alerts:
          - exp_labels: {severity: critical, job: h, job_id: job-1, job_name: a}
            exp_annotations:
              summary: The loss of job-1 (a) has not recovered from a spike
              explain: halfstep explain job-1
              runbook: docs/monitoring.md#halfsteplossdiverging
      - {eval_time: 5m, alertname: HalfstepWrongArithmetic, exp_alerts: []}
      - eval_time: 25m
        alertname: HalfstepWrongArithmetic
        exp_alerts:
          - exp_labels: {severity: critical, job: h, job_id: job-1, job_name: a}
            exp_annotations:
              summary: A worker of job-1 (a) has miscalculated
              explain: halfstep explain job-1
              runbook: docs/monitoring.md#halfstepwrongarithmetic
      - {eval_time: 5m, alertname: HalfstepStraggler, exp_alerts: []}
      - eval_time: 25m
        alertname: HalfstepStraggler
        exp_alerts:
          - exp_labels: {severity: warning, job: h, job_id: job-1, job_name: a}
            exp_annotations:
              summary: job-1 (a) has a slow worker
              explain: halfstep explain job-1
              runbook: docs/monitoring.md#halfstepstraggler

  - interval: 1m
    input_series:
      - {series: 'halfstep_frozen_workers_total{job="h", job_id="job-1"}', values: 0x10 1x20}
      - {series: 'halfstep_lost_shards_total{job="h", job_id="job-2"}', values: 0x10 1x20}
      - {series: 'halfstep_shard_copies{job="h", job_id="job-3"}', values: 2x10 1x20}
      # One that made up its copies in time, and one that never had two.
      - {series: 'halfstep_shard_copies{job="h", job_id="job-4"}', values: 2x20 1x2 2x8}
      - {series: 'halfstep_shard_copies{job="h", job_id="job-5"}', values: 1x30}
    promql_expr_test:
      - expr: count by (alertname, job_id) (ALERTS{alertstate="firing", job_id!=""})
        eval_time: 23m
        exp_samples:
          - {labels: '{alertname="HalfstepWorkerFrozen", job_id="job-1"}', value: 1}
          - {labels: '{alertname="HalfstepShardAtRisk", job_id="job-2"}', value: 1}
          - {labels: '{alertname="HalfstepShardAtRisk", job_id="job-3"}', value: 1}

  - interval: 1m
    input_series:
      - {series: 'halfstep_archive_failing_jobs{job="dead"}', values: 1x30}
      - {series: 'halfstep_archive_lag_seconds{job="slow"}', values: 3000+60x30}
      - {series: 'halfstep_archive_failing_jobs{job="blip"}', values: 0x20 1x5 0x5}
    promql_expr_test:
      - expr: count by (job) (ALERTS{alertstate="firing", alertname="HalfstepArchiveBehind"})
        eval_time: 25m
        exp_samples:
          - {labels: '{job="dead"}', value: 1}
          - {labels: '{job="slow"}', value: 1}
