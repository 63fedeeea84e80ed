#include "coordinator/server/options.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "common/process/command_line.h"
#include "common/remote_names.h"
#include "common/spec/spec.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

StatusOr<Path> RealFolder(const char* flag, const std::string& path) {
  const StatusOr<Path> real = RealPath(path);
  if (!real.ok()) return Error(real.status().code(), "{}: {}", flag, Message(real.status()));
  if (!IsUtf8(real->string())) return Invalid("the path {} is not UTF-8", real->string());
  return *real;
}

Status CheckSecretsAreHidden(const Options& options, const Sandbox& sandbox) {
  for (const std::string& secret : {options.tls.key, options.token_folder}) {
    const Path real = FollowLinks(secret).value_or("");
    const auto holds = [&](const Path& root) { return IsWithin(real, root); };
    if (!secret.empty() && (holds(sandbox.volume) || std::ranges::any_of(sandbox.roots, holds)))
      return Invalid(
          "{} is where jobs and clients can read it; move it, or choose another --volume", secret);
  }
  if (options.archive.empty()) return OkStatus();
  const bool is_folder = !HasRemoteName(options.archive) && !options.archive.starts_with(':');
  const Path folder = is_folder ? FollowLinks(options.archive).value_or("") : "";
  if (is_folder && (IsWithin(folder, sandbox.volume) || IsWithin(sandbox.volume, folder)))
    return Invalid("--archive must be apart from the folder that it is a copy of");
  const auto holds = [&](const Path& root) { return is_folder && IsWithin(folder, root); };
  if (!options.token_folder.empty() &&
      (IsOnRemotes(options.archive, sandbox.remotes) || std::ranges::any_of(sandbox.roots, holds)))
    return Invalid(
        "--archive is where every job can read it, and with it other owners' models; move it");
  return OkStatus();
}

Status ReadLimits(const char* flag, const std::vector<std::string>& entries, int least, int most,
                  std::map<std::string, int>& limits) {
  for (const std::string& entry : entries) {
    const std::string name = entry.substr(0, entry.find('='));
    int& limit = limits[name];
    if (name == entry || !absl::SimpleAtoi(entry.substr(name.size() + 1), &limit) ||
        limit < least || limit > most)
      return Invalid("{} is \"{}\", but must be NAME=N, with N from {} to {}", flag, entry, least,
                     most);
    if (name != "*") HS_RETURN_IF_ERROR(Annotate(CheckOwnerName(name), flag));
  }
  return OkStatus();
}

void AddSharingFlags(CLI::App& app, Options& options) {
  const auto add_list = [&](const char* flag, std::vector<std::string>& values, const char* type,
                            const char* help) {
    return app.add_option(flag, values, help)->type_name(type)->default_str("");
  };
  app.add_option("--web", options.web,
                 "Where to serve the web page; port 0 picks a free one, and `none` serves no page")
      ->type_name("HOST:PORT");
  add_list("--web-host", options.web_hosts, "NAME",
           "Without tokens: a DNS name by which the page may be opened; may be repeated");
  add_list("--owner-workers", options.owner_workers, "NAME=N",
           "The most workers for all jobs of an owner, or with * of each other; may be repeated")
      ->needs("--token-dir");
  add_list("--owner-priority", options.owner_priorities, "NAME=N",
           "The highest priority for an owner, or with * for each other; may be repeated")
      ->needs("--token-dir");
  app.add_option("--archive", options.archive,
                 "Keep a copy of each checkpoint and export in this folder or rclone remote")
      ->type_name("REMOTE");
  add_list("--data-remote", options.data_remotes, "REMOTE",
           "Jobs may read under this rclone path, as in s3:corpora; may be repeated");
}

}  // namespace

void AddFlags(CLI::App& app, Options& options) {
  app.option_defaults()->always_capture_default();
  app.add_option("--listen", options.listen, "Where to serve gRPC; port 0 picks a free one")
      ->type_name("HOST:PORT");
  app.add_option("--metrics", options.metrics, "Where to serve /metrics")->type_name("HOST:PORT");
  app.add_option("--state-dir", options.state_folder, "The database's folder, on a local disk")
      ->type_name("DIR");
  app.add_option("--volume", options.volume,
                 "Data and job folders; workers must see it at the same path")
      ->type_name("DIR");
  app.add_option("--ready-file", options.ready_file, "Write the bound addresses here, as JSON")
      ->type_name("FILE");
  app.add_option("--heartbeat-timeout", options.heartbeat_seconds,
                 "A worker that is silent for this long is dropped")
      ->type_name("SECONDS")
      ->envname("HALFSTEP_HEARTBEAT_TIMEOUT")
      ->check(CLI::Range(0.5, 86400.0));
  app.add_option("--reconnect-timeout", options.reconnect_seconds,
                 "After a restart, how long to wait for a job's workers before using a checkpoint")
      ->type_name("SECONDS")
      ->envname("HALFSTEP_RECONNECT_TIMEOUT")
      ->check(CLI::Range(0.0, 86400.0));
  CLI::Option* certificate =
      app.add_option("--tls-cert", options.tls.certificate, "Serve TLS with this chain, in PEM")
          ->type_name("FILE");
  certificate->needs(app.add_option("--tls-key", options.tls.key, "The private key of --tls-cert")
                         ->type_name("FILE")
                         ->needs(certificate));
  app.add_option("--token-dir", options.token_folder,
                 "Take only the tokens in its files viewer, submitter, submitter.NAME and worker")
      ->type_name("DIR");
  app.add_option("--data-root", options.data_roots,
                 "Jobs may read here and on the volume, and nowhere else; may be repeated")
      ->type_name("DIR")
      ->default_str("");
  app.add_option("--drain-timeout", options.drain_seconds,
                 "Seconds that running jobs get to checkpoint when it is asked to stop; 0 for none")
      ->capture_default_str()
      ->check(CLI::Range(0.0, 86400.0));
  app.add_option("--rate-limit", options.rate_limit,
                 "Calls a second for each token; default 500 with tokens, and 0 is none")
      ->check(CLI::Range(0.0, 1e6));
  app.add_flag(
      "--insecure", options.insecure,
      "Without tokens, serve anyone; and allow --listen and --web beyond loopback without TLS");
  AddSharingFlags(app, options);
  AddLogFormat(app);
  AddGroupWritable(app);
}

StatusOr<Sandbox> SandboxFor(const Options& options) {
  Sandbox sandbox{.remotes = options.data_remotes};
  for (const std::string& remote : sandbox.remotes) {
    if (!HasRemoteName(remote) || HasControlCharacter(remote))
      return Invalid(
          "--data-remote must be the name of an rclone remote, a colon and a path, as in "
          "s3:corpora");
  }
  if (IsUrl(options.archive))
    return Invalid(
        "--archive takes a folder, or an rclone remote such as s3:bucket/path, and not a URL");
  HS_ASSIGN_OR_RETURN(sandbox.volume, RealFolder("--volume", options.volume));
  HS_ASSIGN_OR_RETURN(sandbox.state_folder, FollowLinks(options.state_folder));
  if (!IsUtf8(sandbox.state_folder.string()))
    return Invalid("the path {} is not UTF-8", sandbox.state_folder.string());
  if (!options.token_folder.empty() || !options.data_roots.empty())
    sandbox.roots = {sandbox.volume};
  for (const std::string& root : options.data_roots) {
    // Only workers need have it.
    HS_ASSIGN_OR_RETURN(const Path real, FollowLinks(root));
    if (real != sandbox.volume) sandbox.roots.push_back(real);
  }
  HS_RETURN_IF_ERROR(CheckSecretsAreHidden(options, sandbox));
  return sandbox;
}

StatusOr<OwnerLimits> LimitsFor(const Options& options) {
  OwnerLimits limits;
  HS_RETURN_IF_ERROR(
      ReadLimits("--owner-workers", options.owner_workers, 0, kMaxWorkers, limits.workers));
  HS_RETURN_IF_ERROR(ReadLimits("--owner-priority", options.owner_priorities, -kMaxPriority,
                                kMaxPriority, limits.priority));
  return limits;
}

StatusOr<Address> ParseGuarded(const Options& options, const std::string& text) {
  HS_ASSIGN_OR_RETURN(Address address, Address::Parse(text));
  const bool guarded = !options.token_folder.empty() && !options.tls.key.empty();
  if (address.IsLoopback() || guarded || options.insecure) return address;
  return Invalid(
      "anyone who can reach {} could run jobs and read files; give --tls-cert, --tls-key and "
      "--token-dir, or else --insecure if you trust that network",
      text);
}

}  // namespace halfstep::coordinator
