#include "coordinator/web/page.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <arpa/inet.h>

#include <condition_variable>
#include <ranges>

#include "common/process/command_line.h"
#include "common/report/event_text.h"
#include "common/spec/words.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

constexpr size_t kMaxEndedJobsShown = 500;
constexpr int kMaxWorkersShown = 500;
constexpr int64_t kLongHistoryEvents = 50'000;

int HttpCodeOf(const Status& status) {
  switch (status.code()) {
    case StatusCode::kInvalidArgument:
      return 400;
    case StatusCode::kUnauthenticated:
      return 401;
    case StatusCode::kPermissionDenied:
      return 403;
    case StatusCode::kNotFound:
      return 404;
    case StatusCode::kFailedPrecondition:
      return 409;
    case StatusCode::kResourceExhausted:
      return 429;
    default:
      return 500;
  }
}

HttpResponse JsonResponse(int code, std::string body) {
  return {code, std::move(body), {{"Content-Type", "application/json"}}};
}

const char* MediaTypeOf(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

bool IsIpAddress(const std::string& host) {
  in6_addr ignored{};
  return inet_pton(AF_INET, host.c_str(), &ignored) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &ignored) == 1;
}

StatusOr<Range> StepsOf(const HttpRequest& request) {
  constexpr int64_t kLastStep = INT64_MAX / 2;
  Range steps{0, kLastStep};
  for (const auto& [key, step] : {std::pair("from", &steps.begin), {"to", &steps.end}}) {
    if (request.query.contains(key) &&
        !(absl::SimpleAtoi(request.query.at(key), step) && *step >= 0 && *step <= kLastStep))
      return Invalid("`{}` must be a step", key);
  }
  return Range{steps.begin, steps.end + 1};
}

// What a list shows of a job. The spec may have a megabyte.
Json Summarize(const v1::Job& job) {
  return {{"id", job.id()},
          {"name", job.spec().name()},
          {"owner", job.owner()},
          {"state", StateText(job)},
          {"reason", job.reason()},
          {"priority", job.spec().priority()},
          {"total_steps", TotalSteps(job)},
          {"progress", ToJson(job.progress())},
          {"workers", job.workers_size()},
          {"submit_time", job.submit_time().seconds()}};
}

}  // namespace

Page::Page(Site& site, Authorizer& authorizer, DigestCache& digests, std::set<std::string> hosts)
    : site_(site),
      authorizer_(authorizer),
      digests_(digests),
      hosts_(std::move(hosts)),
      reader_([this](const std::stop_token& stop) { ReadAhead(stop); }) {}

void Page::ReadAhead(const std::stop_token& stop) {
  LowerThreadPriority();
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any pause;
  while (!pause.wait_for(lock, stop, std::chrono::seconds(10),
                         [&] { return stop.stop_requested(); })) {
    size_t room = DigestCache::kMaxDigests / 2;
    for (const auto overview = site_.Look(); const auto& job : overview->jobs) {
      if (job->state() != v1::JOB_STATE_RUNNING || job->history_size() < kLongHistoryEvents)
        continue;
      if (room-- == 0 || stop.stop_requested()) break;
      DigestOf(*job);
    }
  }
}

std::shared_ptr<JobDigest> Page::DigestOf(const v1::Job& job) {
  return digests_.Get(site_.FolderOf(job).history(), site_.ResumeCommand(job));
}

// Another site could point a name of its own at this machine, or have the browser send a request
// whose answer it need not read.
Status Page::CheckSource(const HttpRequest& request) const {
  HS_RETURN_IF_ERROR(authorizer_.CheckAccount(request.endpoints).status());
  if (authorizer_.has_tokens()) return OkStatus();
  const std::string authority = Lowercase(request.Header("host"));
  const StatusOr<Address> with_port = Address::Parse(authority);
  const std::string host =
      (with_port.ok() ? *with_port : Address::Parse(authority + ":80").value_or(Address())).host;
  if (host != "localhost" && !IsIpAddress(host) && !hosts_.contains(host))
    return absl::PermissionDeniedError(
        "without tokens, the page opens only as localhost, by an IP address, or by a name that "
        "--web-host gives");
  const std::string origin = Lowercase(request.Header("origin"));
  const std::string site = request.Header("sec-fetch-site");
  // A link from elsewhere may open the page.
  const bool is_link = request.path == "/" && request.method == "GET" && origin.empty();
  if ((!origin.empty() && origin != "http://" + authority && origin != "https://" + authority) ||
      (!site.empty() && site != "same-origin" && site != "none" && !is_link))
    return absl::PermissionDeniedError("the request comes from another site");
  // No form can send this header, and a script of another site may not.
  if (request.method == "POST" && !request.headers.contains("x-halfstep-page"))
    return absl::PermissionDeniedError("a command needs the header X-Halfstep-Page");
  return OkStatus();
}

Json Page::DescribeOverview(const Caller& caller) {
  const std::shared_ptr<const Overview> overview = site_.Look();
  Json json = {{"version", Version()},
               {"is_cluster", site_.is_cluster()},
               {"has_tokens", authorizer_.has_tokens()},
               {"caller", caller.name},
               {"job_count", overview->jobs.size()},
               {"jobs", Json::array()},
               {"workers", Json::array()}};
  size_t ended = 0;
  for (const auto& job : std::views::reverse(overview->jobs)) {
    if (!HasEnded(job->state()) || ++ended <= kMaxEndedJobsShown)
      json["jobs"].push_back(Summarize(*job));
  }
  int busy = 0;
  for (int shown = 0; const v1::Worker& worker : overview->workers.workers()) {
    busy += worker.job_id().empty() ? 0 : 1;
    if (++shown <= kMaxWorkersShown) json["workers"].push_back(ToJson(worker));
  }
  json.update({{"worker_count", overview->workers.workers_size()}, {"busy_count", busy}});
  return json;
}

Json Page::DescribeJob(const Caller& caller, const v1::Job& job) {
  Json json = Summarize(job);
  json.update(DigestOf(job)->Details());
  json.update(
      {{"may_change", site_.is_cluster() && caller.MayChange(job.owner())},
       {"activity", job.activity()},
       {"engine", job.spec().has_script() ? "script" : job.engine()},
       {"folder", job.folder()},
       {"checkpoints", std::vector<int64_t>(job.checkpoints().begin(), job.checkpoints().end())},
       {"spec", YamlText(ToJson(job.spec()))}});
  if (job.has_archive())
    json["archive"] = {{"text", ArchiveText(job.archive())},
                       {"is_failing", job.archive().has_error()}};
  return json;
}

StatusOr<std::string> Page::AnswerApi(const HttpRequest& request,
                                      const std::vector<std::string>& names) {
  const std::map<std::string, PageCommand> commands = {{"pause", PageCommand::kPause},
                                                       {"resume", PageCommand::kResume},
                                                       {"checkpoint", PageCommand::kCheckpoint},
                                                       {"cancel", PageCommand::kCancel}};
  const bool reads = request.method == "GET";
  absl::Duration retry_after;
  HS_ASSIGN_OR_RETURN(const Caller caller,
                      authorizer_.Admit(request.endpoints, request.Header("authorization"),
                                        reads ? Role::kViewer : Role::kSubmitter, retry_after));
  if (reads && request.path == "/api/overview") return Dump(DescribeOverview(caller));
  if (names.size() < 3 || names.size() > 4 || names[1] != "jobs")
    return absl::NotFoundError("there is no such route");
  const std::string action = names.size() == 4 ? names[3] : "";
  if (request.method == "POST" && commands.contains(action)) {
    HS_RETURN_IF_ERROR(site_.Order(caller, names[2], commands.at(action)));
    return "{}";
  }
  if (!reads || !(action.empty() || action == "curves"))
    return absl::NotFoundError("there is no such route");
  const std::shared_ptr<const Overview> overview = site_.Look();
  const auto job = std::ranges::find(
      overview->jobs, names[2], [](const auto& one) -> const std::string& { return one->id(); });
  if (job == overview->jobs.end()) return absl::NotFoundError("there is no such job");
  if (action.empty()) return Dump(DescribeJob(caller, **job));
  HS_ASSIGN_OR_RETURN(const Range steps, StepsOf(request));
  return DigestOf(**job)->CurvesJson(steps);
}

StatusOr<HttpResponse> Page::Route(const HttpRequest& request) {
  HS_RETURN_IF_ERROR(CheckSource(request));
  const std::vector<std::string> names = absl::StrSplit(request.path, '/', absl::SkipEmpty());
  if (!names.empty() && names[0] == "api") {
    HS_ASSIGN_OR_RETURN(std::string body, AnswerApi(request, names));
    return JsonResponse(200, std::move(body));
  }
  const std::string name = names.empty()                               ? "index.html"
                           : names.size() == 2 && names[0] == "static" ? names[1]
                                                                       : "";
  const auto file = files_.find(name);
  if (file == files_.end() || (request.method != "GET" && request.method != "HEAD"))
    return absl::NotFoundError("there is no such route");
  return HttpResponse{200, std::string(file->second), {{"Content-Type", MediaTypeOf(name)}}};
}

HttpResponse Page::Answer(const HttpRequest& request) {
  StatusOr<HttpResponse> routed = Route(request);
  HttpResponse response = routed.ok() ? *std::move(routed)
                                      : JsonResponse(HttpCodeOf(routed.status()),
                                                     Dump({{"error", Message(routed.status())}}));
  response.headers.insert({{"Content-Security-Policy",
                            "default-src 'none'; script-src 'self'; style-src 'self'; img-src "
                            "'self'; connect-src 'self'; "
                            "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"},
                           {"Cross-Origin-Opener-Policy", "same-origin"},
                           {"Cross-Origin-Resource-Policy", "same-origin"},
                           {"X-Content-Type-Options", "nosniff"},
                           {"Referrer-Policy", "same-origin"},
                           {"Cache-Control", "no-store"}});
  return response;
}

}  // namespace halfstep::coordinator
