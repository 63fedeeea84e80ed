halfstep_library(halfstep_coordinator_job
  SOURCES checkpoint_index.cc crew.cc digest_vote.cc job.cc job_attempts.cc job_commands.cc
          job_exports.cc job_members.cc job_outcomes.cc job_planning.cc job_saving.cc
          pending_checkpoint.cc
  PUBLIC halfstep_coordinator_training)
