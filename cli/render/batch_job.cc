#include "cli/render/batch_job.h"

#include <absl/strings/str_replace.h>

namespace halfstep::cli {
namespace {

// The chart's defaults, which deploy/helm/halfstep/values.yaml has too.
constexpr int kChartUser = 10001;
constexpr int kChartGraceSeconds = 600;
// That of a pod that has handed over its work. With 0 it would count as done, and not be replaced.
constexpr int kDrainedStatus = 143;
constexpr int kKilledStatus = 137;

// Returns `given`, or if that is empty the name of the release's object that ends in `suffix`.
std::string ChartName(const BatchJob& job, const std::string& given, const std::string& suffix) {
  if (!given.empty()) return given;
  std::string name =
      job.release.find("halfstep") == std::string::npos ? job.release + "-halfstep" : job.release;
  name = name.substr(0, 40);
  return name + (name.ends_with('-') ? "" : "-") + suffix;
}

Json PodVariables(const BatchJob& job) {
  Json variables = Json::array();
  const auto set = [&](const char* name, const std::string& value) {
    variables.push_back({{"name", name}, {"value", Unexpanded(value)}});
  };
  for (const auto& [name, field] : {std::pair("HALFSTEP_NAME", "metadata.name"),
                                    {"HALFSTEP_ADVERTISE_HOST", "status.podIP"},
                                    {"NODE_NAME", "spec.nodeName"}})
    variables.push_back({{"name", name}, {"valueFrom", {{"fieldRef", {{"fieldPath", field}}}}}});
  set("HALFSTEP_COORDINATOR", ChartName(job, job.coordinator, "coordinator:7420"));
  set("HALFSTEP_JOB", job.name);
  set("HALFSTEP_METRICS", "0.0.0.0:7430");
  set("HALFSTEP_DRAIN_STATUS", std::to_string(kDrainedStatus));
  if (!job.is_insecure) {
    set("HALFSTEP_CA_FILE", "/etc/halfstep/tls/ca.crt");
    set("HALFSTEP_TOKEN_FILE", "/etc/halfstep/tokens/token");
  }
  set("HOME", "/tmp");
  job.device == "cuda" ? set("NCCL_SOCKET_IFNAME", "eth0") : set("NVIDIA_VISIBLE_DEVICES", "void");
  return variables;
}

Json PodSpec(const BatchJob& job, const std::vector<std::string>& command) {
  Json mounts = Json::array();
  Json volumes = Json::array();
  const auto mount = [&](const char* name, const char* path, const char* kind, const Json& source) {
    mounts.push_back({{"name", name}, {"mountPath", path}});
    volumes.push_back({{"name", name}, {kind, source}});
  };
  const auto secret = [](const std::string& name, const std::string& key, const char* path) {
    return Json{{"secretName", name},
                {"defaultMode", 0440},
                {"items", Json::array({{{"key", key}, {"path", path}}})}};
  };
  mount("data", "/data", "persistentVolumeClaim",
        {{"claimName", ChartName(job, job.claim, "data")}});
  mount("shm", "/dev/shm", "emptyDir", {{"medium", "Memory"}});
  if (!job.is_insecure) {
    mount("tls", "/etc/halfstep/tls", "secret",
          secret(ChartName(job, job.tls_secret, "tls"), "ca.crt", "ca.crt"));
    mount("tokens", "/etc/halfstep/tokens", "secret",
          secret(ChartName(job, job.token_secret, "tokens"),
                 job.owner.empty() ? "submitter" : "submitter." + job.owner, "token"));
  }
  Json container = {{"name", "worker"},
                    {"image", job.image},
                    {"command", command},
                    {"env", PodVariables(job)},
                    {"ports", Json::array({{{"name", "metrics-0"}, {"containerPort", 7430}}})},
                    {"resources", {{"requests", {{"cpu", job.cpu}, {"memory", job.memory}}}}},
                    {"securityContext",
                     {{"allowPrivilegeEscalation", false}, {"capabilities", {{"drop", {"ALL"}}}}}},
                    {"terminationMessagePolicy", "FallbackToLogsOnError"},
                    {"volumeMounts", mounts}};
  Json pod = {{"restartPolicy", "Never"},
              {"terminationGracePeriodSeconds", kChartGraceSeconds},
              {"automountServiceAccountToken", false},
              {"enableServiceLinks", false},
              {"securityContext",
               {{"runAsNonRoot", true},
                {"runAsUser", kChartUser},
                {"runAsGroup", kChartUser},
                {"fsGroup", kChartUser},
                {"fsGroupChangePolicy", "OnRootMismatch"},
                {"seccompProfile", {{"type", "RuntimeDefault"}}}}}};
  if (job.device == "cuda") {
    container["resources"]["limits"] = {{"nvidia.com/gpu", 1}};
    pod["tolerations"] = Json::array(
        {{{"key", "nvidia.com/gpu"}, {"operator", "Exists"}, {"effect", "NoSchedule"}}});
  }
  pod.update({{"containers", Json::array({container})}, {"volumes", volumes}});
  return pod;
}

// A pod that is deleted, evicted or killed is replaced however often that happens. Status 2 means
// that the job is wrong, so no other pod would do better.
Json PodFailurePolicy() {
  const auto on_exit = [](const char* action, const std::vector<int>& statuses) {
    return Json{{"action", action}, {"onExitCodes", {{"operator", "In"}, {"values", statuses}}}};
  };
  return {{"rules", Json::array({{{"action", "Ignore"},
                                  {"onPodConditions", Json::array({{{"type", "DisruptionTarget"},
                                                                    {"status", "True"}}})}},
                                 on_exit("Ignore", {kKilledStatus, kDrainedStatus}),
                                 on_exit("FailJob", {2})})}};
}

}  // namespace

std::string Unexpanded(const std::string& text) { return absl::StrReplaceAll(text, {{"$", "$$"}}); }

Json BatchJobManifest(const BatchJob& job, const std::vector<std::string>& command) {
  // The chart's network policies and its PodMonitor select by these.
  const Json labels = {{"app.kubernetes.io/name", "halfstep"},
                       {"app.kubernetes.io/instance", job.release},
                       {"app.kubernetes.io/component", "job"}};
  Json metadata = {{"name", job.name}, {"labels", labels}};
  // When the Halfstep job fails every pod does, and so this Job.
  Json spec = {{"parallelism", job.workers},
               {"completions", job.workers},
               {"backoffLimit", job.workers - 1},
               {"podFailurePolicy", PodFailurePolicy()}};
  if (!job.queue.empty()) {
    metadata["labels"]["kueue.x-k8s.io/queue-name"] = job.queue;
    spec["suspend"] = true;
  }
  spec["template"] = {{"metadata", {{"labels", labels}}}, {"spec", PodSpec(job, command)}};
  return {{"apiVersion", "batch/v1"}, {"kind", "Job"}, {"metadata", metadata}, {"spec", spec}};
}

}  // namespace halfstep::cli
