#pragma once

#include <string>

#include "common/spec/engines.h"
#include "halfstep/store/v1/job_record.pb.h"

namespace halfstep::coordinator {

// Owns the choice of a job's engine, and the reason for it.
//
//   Open -> Settled, and back to Open when the job is resumed from its start
//
// The choice is open while it depends on a model and data that no worker has tried. A script's job
// has no engine, and its choice is never open.
class EngineSelector {
 public:
  // Takes its part of a stored or a new record, whose job has the resolved `spec`.
  EngineSelector(const store::v1::JobRecord& record, const v1::JobSpec& spec);
  // Overwrites its part of `record`.
  void WriteTo(store::v1::JobRecord& record) const;

  bool is_open() const { return choice_.engine.empty() && !choice_.reason.empty(); }
  // Empty while the choice is open.
  const std::string& name() const { return choice_.engine; }
  // Whether a worker of `engine` may work on the job.
  bool Accepts(const std::string& engine) const { return is_open() || engine == choice_.engine; }

  void Settle(EngineChoice choice) { choice_ = std::move(choice); }
  // Forgets the choice, and makes it anew if the keys of `spec` decide it.
  void Reopen(const v1::JobSpec& spec);

 private:
  EngineChoice choice_;
};

}  // namespace halfstep::coordinator
