// The commands that need more than the core: a look at the volume, or a line in the log. The API
// and the page both give them. Their errors are those of job_service.proto.
#pragma once

#include "coordinator/server/event_loop.h"

namespace halfstep::coordinator {

StatusOr<v1::SubmitJobResponse> SubmitJob(EventLoop& loop, const Caller& caller,
                                          const v1::SubmitJobRequest& request);
StatusOr<v1::ResumeJobResponse> ResumeJob(EventLoop& loop, const Caller& caller,
                                          const v1::ResumeJobRequest& request);
StatusOr<v1::ExportJobResponse> ExportJob(EventLoop& loop, const Caller& caller,
                                          const v1::ExportJobRequest& request);
StatusOr<v1::DeleteJobResponse> DeleteJob(EventLoop& loop, const Caller& caller,
                                          const v1::DeleteJobRequest& request);
StatusOr<v1::CordonWorkerResponse> CordonWorker(EventLoop& loop, const Caller& caller,
                                                const v1::CordonWorkerRequest& request);

// Runs `probe`, and waits for its result for as long as it `is_wanted`.
StatusOr<v1::ProbeResult> RunProbe(EventLoop& loop, const Caller& caller, v1::Probe probe,
                                   const std::function<bool()>& is_wanted);

// Returns the site of the cluster in `loop`, which must outlive it.
std::unique_ptr<Site> MakeClusterSite(EventLoop& loop);

}  // namespace halfstep::coordinator
