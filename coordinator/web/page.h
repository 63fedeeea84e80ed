#pragma once

#include <set>
#include <string>
#include <thread>

#include "coordinator/web/embedded_files.h"
#include "coordinator/web/http_server.h"
#include "coordinator/web/job_digest.h"
#include "coordinator/web/site.h"

namespace halfstep::coordinator {

// Answers the web page's requests. Any thread may call.
//
//   GET  /, /static/NAME                     The page itself, which holds nothing of any job
//   GET  /api/overview                       For a viewer
//   GET  /api/jobs/ID, /api/jobs/ID/curves   For a viewer. The curves take the steps `from` and
//   `to`. POST /api/jobs/ID/COMMAND                For a submitter who may change that job
//
// A token comes in the header Authorization and never in a cookie, so a browser does not send it
// for another site. Without tokens, the browser's own headers must show that the page is asking.
class Page {
 public:
  // `hosts` are the DNS names by which a page without tokens may be opened, beside localhost. The
  // other arguments must outlive this.
  Page(Site& site, Authorizer& authorizer, DigestCache& digests, std::set<std::string> hosts = {});

  HttpResponse Answer(const HttpRequest& request);

 private:
  Status CheckSource(const HttpRequest& request) const;
  StatusOr<HttpResponse> Route(const HttpRequest& request);
  StatusOr<std::string> AnswerApi(const HttpRequest& request,
                                  const std::vector<std::string>& names);
  Json DescribeOverview(const Caller& caller);
  Json DescribeJob(const Caller& caller, const v1::Job& job);
  std::shared_ptr<JobDigest> DigestOf(const v1::Job& job);
  // Reads along in the long histories of running jobs, so that none is slow to open.
  void ReadAhead(const std::stop_token& stop);

  Site& site_;
  Authorizer& authorizer_;
  DigestCache& digests_;
  const std::set<std::string> hosts_;
  const std::map<std::string_view, std::string_view> files_ = EmbeddedFiles();
  std::jthread reader_;
};

}  // namespace halfstep::coordinator
