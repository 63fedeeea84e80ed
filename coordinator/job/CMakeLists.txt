halfstep_library(halfstep_coordinator_job
  SOURCES attempts.cc auditor.cc barrier.cc checkpoint_index.cc checkpointer.cc checkpoints.cc commands.cc
          consistency_checker.cc digest_vote.cc drill_master.cc ending.cc engine_selector.cc
          engines.cc
          evaluations.cc exporter.cc exports.cc generations.cc history.cc job.cc job_parts.cc
          lifecycle.cc members.cc membership.cc miscalculations.cc pace_monitor.cc placement.cc
          planner.cc progress.cc reports.cc restorer.cc settings.cc time_account.cc transaction.cc
  PUBLIC halfstep_coordinator_training)
