groups:
  - name: halfstep
    rules:
      # Policies that start very high fall a long way at first, but stay above 128.
      - alert: HalfstepLossScaleCollapsing
        expr: |
          halfstep_loss_scale_min < 128
          and halfstep_loss_scale_min * 256 <= max_over_time(halfstep_loss_scale_max[15m])
          and on (job, job_id) sum by (job, job_id) (halfstep_faults_total) >= 3
        labels: {severity: critical}
        annotations:
          summary: "The loss scale of {{ $labels.job_id }} ({{ $labels.job_name }}) has fallen to {{ $value }}"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfsteplossscalecollapsing

      - alert: HalfstepHighUnderflow
        expr: |
          halfstep_underflow_ratio > 0.01
          and on (job, job_id) halfstep_job_state{state=~"starting|running"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} ({{ $labels.job_name }}) flushes {{ $value | humanizePercentage }} of its activation gradients to zero"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstephighunderflow

      - alert: HalfstepForwardFaults
        expr: |
          sum without (cause) (
            increase(halfstep_faults_total{cause=~"forward_.*|non_finite_weight|weight_too_large"}[10m])
          ) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} ({{ $labels.job_name }}) has faults that no loss scale can cure"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepforwardfaults

      - alert: HalfstepJobStalled
        expr: |
          (increase(halfstep_applied_seconds_total[10m]) == 0 or increase(halfstep_stalls_total[10m]) > 0)
          and on (job, job_id) halfstep_job_state{state=~"starting|running"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job_id }} ({{ $labels.job_name }}) is not taking steps"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepjobstalled

      - alert: HalfstepWorkerFlapping
        expr: increase(halfstep_joins_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The worker {{ $labels.worker }} keeps reconnecting"
          runbook: docs/monitoring.md#halfstepworkerflapping

      - alert: HalfstepCheckpointStale
        expr: |
          (
            time() - halfstep_checkpoint_timestamp_seconds > 2 * 3600
            or increase(halfstep_checkpoint_failures_total[30m]) > 0
          )
          and on (job, job_id) halfstep_job_state{state=~"starting|running"}
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} ({{ $labels.job_name }}) has no recent checkpoint, or could not write one"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepcheckpointstale

      - alert: HalfstepReplicasDiverged
        expr: increase(halfstep_divergences_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The replicas of {{ $labels.job_id }} ({{ $labels.job_name }}) differed"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepreplicasdiverged

      - alert: HalfstepLossDiverging
        expr: halfstep_diverging > 0
        labels: {severity: critical}
        annotations:
          summary: "The loss of {{ $labels.job_id }} ({{ $labels.job_name }}) has not recovered from a spike"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfsteplossdiverging

      - alert: HalfstepWrongArithmetic
        expr: increase(halfstep_miscalculations_total[30m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A worker of {{ $labels.job_id }} ({{ $labels.job_name }}) has miscalculated"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepwrongarithmetic

      - alert: HalfstepStraggler
        expr: halfstep_slow_workers > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} ({{ $labels.job_name }}) has a slow worker"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepstraggler

      - alert: HalfstepWorkerFrozen
        expr: increase(halfstep_frozen_workers_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker of {{ $labels.job_id }} ({{ $labels.job_name }}) froze or was cut off"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepworkerfrozen

      - alert: HalfstepShardAtRisk
        expr: |
          increase(halfstep_lost_shards_total[30m]) > 0
          or (halfstep_shard_copies == 1 and max_over_time(halfstep_shard_copies[6h]) > 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} ({{ $labels.job_name }}) has lost a shard, or is down to one copy of it"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepshardatrisk

      - alert: HalfstepArchiveBehind
        expr: halfstep_archive_failing_jobs > 0 or halfstep_archive_lag_seconds > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Checkpoints are not reaching the archive"
          runbook: docs/monitoring.md#halfsteparchivebehind

      - alert: HalfstepJobFailed
        expr: halfstep_job_state{state="failed"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_id }} ({{ $labels.job_name }}) has failed"
          explain: "halfstep explain {{ $labels.job_id }}"
          runbook: docs/monitoring.md#halfstepjobfailed

      - alert: HalfstepCoordinatorDown
        expr: |
          group by (job) (max_over_time(halfstep_queue_wait_seconds[1d])) unless on (job) halfstep_queue_wait_seconds
          or on () absent(halfstep_queue_wait_seconds)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No coordinator is being scraped"
          runbook: docs/monitoring.md#halfstepcoordinatordown
