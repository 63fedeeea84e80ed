halfstep_library(halfstep_coordinator_core
  SOURCES advice.cc agreement.cc allotment.cc cluster.cc cluster_workers.cc crew.cc draft.cc
          evidence.cc job.cc job_attempts.cc job_commands.cc job_exports.cc job_members.cc
          job_outcomes.cc job_planning.cc job_saving.cc ladder.cc ledger.cc loss_scaler.cc
          probes.cc schedule.cc training.cc training_verdicts.cc
  PUBLIC halfstep_common_job)
