halfstep_library(halfstep_cli
  SOURCES local/joined_worker.cc local/local_cluster.cc local/local_engine.cc local/local_run.cc
          local/log_relay.cc local/prober.cc local/run_folders.cc local/script_command.cc
          local/script_workers.cc render/batch_job.cc
          render/display.cc render/follower.cc
          rpc/connection.cc rpc/file_transfer.cc rpc/job_control.cc rpc/job_watch.cc
          rpc/remote_volume.cc rpc/upload_advice.cc
  PUBLIC halfstep_common_process halfstep_coordinator_web
  PRIVATE halfstep_proto_grpc)

halfstep_program(halfstep
  SOURCES commands/bench.cc commands/cancel.cc commands/checkpoint.cc commands/cp.cc
          commands/delete.cc commands/doctor.cc commands/evaluate.cc commands/explain.cc
          commands/export.cc commands/flags.cc commands/generate.cc commands/history.cc
          commands/join.cc commands/logs.cc commands/manifest.cc commands/view.cc
          commands/list.cc commands/ls.cc commands/pause.cc commands/prepare.cc commands/preview.cc
          commands/registry.cc commands/resume.cc commands/rm.cc commands/run.cc commands/set.cc
          commands/status.cc commands/submit.cc commands/verify.cc commands/watch.cc
          commands/workers.cc main.cc
  LIBRARIES halfstep_cli)
