#include "coordinator/training/audit.h"

#include <algorithm>
#include <cmath>

namespace halfstep::coordinator {
namespace {

constexpr size_t kMajority = 4;
// A wrong result is at least this many times as far from the majority as its members are from each
// other. Six results that scatter at random have that shape about once in 100,000 audits of a
// share.
constexpr double kSeparation = 200;

struct Opinion {
  int rank = 0;
  AuditRound::Result result;
};

// The larger magnitude over the smaller, less 1. A value under `least` counts as that.
double Apart(double a, double b, double least) {
  if (std::isnan(a) || std::isnan(b)) return 0;
  return std::abs(a - b) / std::max(std::min(std::abs(a), std::abs(b)), least);
}

double Distance(const Opinion& a, const Opinion& b) {
  return std::max(Apart(a.result.norm, b.result.norm, 1e-15),
                  Apart(a.result.loss, b.result.loss, 1e-2));
}

double Spread(std::span<const Opinion> opinions) {
  double spread = 0;
  for (const Opinion& a : opinions) {
    for (const Opinion& b : opinions) spread = std::max(spread, Distance(a, b));
  }
  return spread;
}

// The largest distance between two opinions of `rank`.
double OwnSpread(std::vector<Opinion> opinions, int rank) {
  std::erase_if(opinions, [&](const Opinion& opinion) { return opinion.rank != rank; });
  return Spread(opinions);
}

// Looks for a majority that is far from all the other opinions, and notes those.
bool FindMajority(std::vector<Opinion> opinions, AuditFinding& finding) {
  for (const Opinion& centre : std::vector(opinions)) {
    std::ranges::sort(opinions, {}, [&](const Opinion& other) { return Distance(centre, other); });
    for (size_t size = kMajority; size < opinions.size(); ++size) {
      const double gap = Distance(centre, opinions[size]);
      if (gap <= kAuditTolerance || gap < kSeparation * Spread(std::span(opinions).first(size)))
        continue;
      for (const Opinion& odd : std::span(opinions).subspan(size)) {
        finding.outvoted.insert(odd.rank);
        if (OwnSpread(opinions, odd.rank) > kAuditTolerance) finding.erratic.insert(odd.rank);
      }
      return true;
    }
  }
  return false;
}

}  // namespace

AuditRound AuditRound::Of(Reports reports, int dp_size, int rotation) {
  AuditRound round{.rotation = rotation};
  for (const worker::v1::Report& report : reports) {
    const worker::v1::Trained& trained = report.trained();
    const double weight = trained.scores().weight();
    const double own =
        trained.has_own_norm() && std::isfinite(trained.own_norm()) ? trained.own_norm() : NAN;
    round.results.push_back({dp_size == 1 ? trained.grad_norm() : own,
                             weight > 0 ? trained.scores().loss_sum() / weight : NAN});
  }
  return round;
}

double Lopsidedness(const AuditRound& round, int dp_size) {
  double largest = 1;
  for (int first = 0; first < std::ssize(round.results); first += dp_size) {
    std::vector<double> norms;
    for (const AuditRound::Result& result : std::span(round.results).subspan(first, dp_size)) {
      if (result.norm > 0) norms.push_back(result.norm);
    }
    if (norms.empty()) continue;
    std::ranges::sort(norms);
    largest = std::max(largest, norms.back() / norms[(norms.size() - 1) / 2]);
  }
  return largest;
}

bool PassesSpotCheck(Reports reports, int dp_size) {
  const AuditRound round = AuditRound::Of(reports, dp_size, 0);
  bool has_gradient = false;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const AuditRound::Result& result = round.results[rank];
    const int first = rank - rank % dp_size;
    if (reports[rank].trained().has_fault() || std::isnan(result.norm) ||
        Distance({rank, result}, {first, round.results[first]}) > kAuditTolerance)
      return false;
    has_gradient |= result.norm > 0;
  }
  return has_gradient;
}

AuditFinding CompareRounds(std::span<const AuditRound> rounds, int dp_size) {
  AuditFinding finding;
  for (int share = 0; share < std::ssize(rounds.front().results); ++share) {
    std::vector<Opinion> opinions;
    for (const AuditRound& round : rounds) {
      const int place = share % dp_size;
      const int rank = share - place + (place + dp_size - round.rotation % dp_size) % dp_size;
      opinions.push_back({rank, round.results[rank]});
    }
    const double spread = Spread(opinions);
    finding.factor = std::max(finding.factor, 1 + spread);
    if (spread <= kAuditTolerance || FindMajority(opinions, finding)) continue;
    for (const Opinion& opinion : opinions) {
      finding.disputing.insert(opinion.rank);
      finding.is_noisy |= kSeparation * OwnSpread(opinions, opinion.rank) > spread;
    }
  }
  // Most workers do not fail at once. The work itself has changed, as it may in a script.
  finding.is_noisy |= dp_size > 1 && 2 * finding.outvoted.size() > rounds.front().results.size();
  return finding;
}

}  // namespace halfstep::coordinator
