#!/usr/bin/env bash
# Lends a Slurm allocation to one job of a Halfstep coordinator, whose volume the nodes see too.
#
#   export HALFSTEP_COORDINATOR=head:7420 HALFSTEP_CA_FILE=... HALFSTEP_TOKEN_FILE=...
#   sbatch examples/slurm.sh halfstep join job.yaml
#   HALFSTEP_JOB=NAME sbatch examples/slurm.sh python train.py
#
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=4
# The others go on if a node fails.
#SBATCH --no-kill
# Five minutes before the time limit the workers save and leave. The next sbatch goes on from there.
#SBATCH --signal=TERM@300
set -u

# Each worker is a step of its own, so that one which is killed can be started again.
serve() {
  local status
  for _ in {1..20}; do
    srun --exact --nodes=1 --ntasks=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@"
    status=$?
    ((status > 128)) || break
    sleep 1
  done
  return "$status"
}

workers=()
for ((i = 0; i < SLURM_NTASKS; i++)); do
  serve "$@" &
  workers+=($!)
done
outcome=0
for worker in "${workers[@]}"; do
  wait "$worker" || outcome=$?
done
exit "$outcome"
