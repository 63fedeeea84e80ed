// Run folders as a site for the web page.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "coordinator/web/job_digest.h"
#include "coordinator/web/site.h"

namespace halfstep::cli {

// Returns a site with a job for each of `folders` that has a history, or else for each such folder
// inside it. It only reads them. `digests` must outlive it.
StatusOr<std::unique_ptr<coordinator::Site>> OpenRunFolders(const std::vector<std::string>& folders,
                                                            coordinator::DigestCache& digests);

}  // namespace halfstep::cli
