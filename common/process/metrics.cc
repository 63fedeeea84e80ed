#include "common/process/metrics.h"

#include <CivetServer.h>
#include <prometheus/exposer.h>

#include <atomic>
#include <chrono>
#include <limits>

#include "common/spec/protocol.h"
#include "common/spec/words.h"

namespace halfstep {

namespace {

using Clock = std::chrono::steady_clock;

std::atomic<Clock::time_point> healthy_until = Clock::time_point::max();
std::atomic<bool> is_ready = false;
// It takes up to two seconds to stop, so it is left to end with the process. It holds the registry
// only weakly.
prometheus::Exposer* exposer = nullptr;

// Returns 0 for a request that is not a probe.
int AnswerProbe(mg_connection* connection) {
  const char* uri = mg_get_request_info(connection)->local_uri;
  const std::string_view path = uri == nullptr ? "" : uri;
  if (path != "/healthz" && path != "/readyz") return 0;
  const bool good = Clock::now() < healthy_until.load() && (path == "/healthz" || is_ready);
  mg_printf(connection, "HTTP/1.1 %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n",
            good ? "200 OK" : "503 Service Unavailable");
  return good ? 200 : 503;
}

}  // namespace

void MetricsServer::Pulse(bool ready) {
  healthy_until = Clock::now() + std::chrono::minutes(1);
  is_ready = ready;
}

StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(Address address) {
  std::unique_ptr<MetricsServer> server(new MetricsServer());
  try {
    CivetCallbacks callbacks;
    callbacks.begin_request = AnswerProbe;
    exposer = new prometheus::Exposer(address.ToString(), 4, &callbacks);
  } catch (const std::exception&) {
    return Error(
        StatusCode::kUnavailable,
        "cannot serve metrics on {}; the port may be in use, so choose another with --metrics",
        address.ToString());
  }
  exposer->RegisterCollectable(server->registry_);
  address.port = exposer->GetListeningPorts().front();
  server->address_ = std::move(address);
  return server;
}

SeriesSet::~SeriesSet() {
  for (const auto& remove : removals_) remove();
}

template <typename Metric, typename... Args>
Metric& SeriesSet::Add(prometheus::Family<Metric>& family, Labels labels, const Args&... args) {
  labels.insert(labels_.begin(), labels_.end());
  Metric& metric = family.Add(labels, args...);
  removals_.emplace_back([&family, &metric] { family.Remove(&metric); });
  return metric;
}

prometheus::Gauge& SeriesSet::AddGauge(const std::string& name, const std::string& help,
                                       Labels more) {
  return Add(prometheus::BuildGauge().Name(name).Help(help).Register(registry_), std::move(more),
             std::numeric_limits<double>::quiet_NaN());
}

prometheus::Counter& SeriesSet::AddCounter(const std::string& name, const std::string& help,
                                           Labels more) {
  return Add(prometheus::BuildCounter().Name(name).Help(help).Register(registry_), std::move(more));
}

prometheus::Histogram& SeriesSet::AddSeconds(const std::string& name, const std::string& help) {
  return Add(prometheus::BuildHistogram().Name(name).Help(help).Register(registry_), {},
             prometheus::Histogram::BucketBoundaries{1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3,
                                                     1, 3, 10, 30, 100});
}

AttemptMetrics::AttemptMetrics(SeriesSet& series, const std::string& prefix)
    : loss_scale_(series.AddGauge("halfstep_loss_scale", "The loss scale of the last attempt.")),
      step_(series.AddGauge(prefix + "step", "The last applied step.")),
      loss_(
          series.AddGauge(prefix + "loss", "The training loss of the last applied step, in nats.")),
      gradient_norm_(series.AddGauge(prefix + "gradient_norm",
                                     "The last applied step's gradient norm, before clipping.")),
      learning_rate_(series.AddGauge(prefix + "learning_rate", "The last applied step's rate.")),
      tokens_(series.AddCounter(prefix + "tokens_total", "Target tokens in applied steps.")),
      processed_tokens_(series.AddCounter(prefix + "processed_tokens_total",
                                          "Tokens that the model read in applied steps.")),
      step_seconds_(
          series.AddSeconds(prefix + "step_seconds", "An attempt's time from plan to verdict.")),
      barrier_seconds_(series.AddSeconds(prefix + "barrier_seconds",
                                         "A worker's wait for the verdict on an attempt.")) {
  for (const v1::Verdict verdict :
       {v1::VERDICT_APPLY, v1::VERDICT_RETRY, v1::VERDICT_SKIP, v1::VERDICT_FAIL}) {
    attempts_[verdict] = &series.AddCounter(prefix + "attempts_total", "Attempts by verdict.",
                                            {{"verdict", WordFor(verdict)}});
  }
}

void AttemptMetrics::Observe(const v1::AttemptEvent& attempt) {
  loss_scale_.Set(attempt.loss_scale());
  step_seconds_.Observe(attempt.seconds());
  barrier_seconds_.Observe(attempt.barrier_seconds());
  if (const auto counter = attempts_.find(attempt.verdict()); counter != attempts_.end()) {
    counter->second->Increment();
  }
  if (attempt.verdict() != v1::VERDICT_APPLY) return;
  step_.Set(static_cast<double>(attempt.step()));
  loss_.Set(attempt.loss());
  gradient_norm_.Set(attempt.grad_norm());
  learning_rate_.Set(attempt.lr());
  tokens_.Increment(static_cast<double>(attempt.tokens()));
  processed_tokens_.Increment(static_cast<double>(ProcessedTokens(attempt)));
}

}  // namespace halfstep
