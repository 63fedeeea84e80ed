// The Prometheus endpoint, and the training series that both daemons export.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/process/address.h"
#include "halfstep/v1/history.pb.h"

namespace halfstep {

// Serves a registry at /metrics, and the probes /healthz and /readyz. A process has one server,
// whose port stays bound until the process ends.
class MetricsServer {
 public:
  // Starts serving at `address`. Port 0 asks for a free port.
  static StatusOr<std::unique_ptr<MetricsServer>> Start(Address address);

  // Records that the main loop is alive, and whether the process is `ready`. The process counts as
  // healthy for a minute after each call, and before the first. Any thread may call.
  static void Pulse(bool ready);

  // Returns the server's address, with the port that was bound.
  const Address& address() const { return address_; }
  prometheus::Registry& registry() { return *registry_; }

 private:
  MetricsServer() = default;

  Address address_;
  std::shared_ptr<prometheus::Registry> registry_ = std::make_shared<prometheus::Registry>();
};

// Prometheus series that share labels, and leave the registry when the set is destroyed. Use a set
// from one thread.
class SeriesSet {
 public:
  using Labels = std::map<std::string, std::string>;

  SeriesSet(prometheus::Registry& registry, Labels labels)
      : registry_(registry), labels_(std::move(labels)) {}
  SeriesSet(const SeriesSet&) = delete;
  SeriesSet& operator=(const SeriesSet&) = delete;
  ~SeriesSet();

  // Adds the gauge `name`, with the labels `more` beside the set's own. A gauge is NaN until it is
  // set.
  prometheus::Gauge& AddGauge(const std::string& name, const std::string& help, Labels more = {});
  // Adds the counter `name`, with the labels `more` beside the set's own.
  prometheus::Counter& AddCounter(const std::string& name, const std::string& help,
                                  Labels more = {});
  // Adds the histogram `name`, with buckets from 0.1 ms to 100 s.
  prometheus::Histogram& AddSeconds(const std::string& name, const std::string& help);

 private:
  template <typename Metric, typename... Args>
  Metric& Add(prometheus::Family<Metric>& family, Labels labels, const Args&... args);

  prometheus::Registry& registry_;
  Labels labels_;
  std::vector<std::function<void()>> removals_;
};

// What each attempt of one job adds to. Names start with `prefix`, so that sums over a cluster do
// not count an attempt once for the coordinator and again for each worker. The loss scale is one
// value everywhere, and has one name.
class AttemptMetrics {
 public:
  AttemptMetrics(SeriesSet& series, const std::string& prefix);

  // Updates the series with `attempt`.
  void Observe(const v1::AttemptEvent& attempt);

 private:
  prometheus::Gauge& loss_scale_;
  prometheus::Gauge& step_;
  prometheus::Gauge& loss_;
  prometheus::Gauge& gradient_norm_;
  prometheus::Gauge& learning_rate_;
  prometheus::Counter& tokens_;
  prometheus::Counter& processed_tokens_;
  prometheus::Histogram& step_seconds_;
  prometheus::Histogram& barrier_seconds_;
  std::map<v1::Verdict, prometheus::Counter*> attempts_;
};

}  // namespace halfstep
