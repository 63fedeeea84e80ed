#include <algorithm>
#include <cmath>
#include <numeric>

#include "worker/engine/generate/search.h"

namespace halfstep {
namespace {

struct Hypothesis {
  Ids tokens;
  double score = 0;
};

struct Candidate {
  double score;
  int32_t beam;
  int32_t token;
};

// The search for one source's translation. Its beams are a run of the decoder's sequences.
class Beams {
 public:
  Beams(const BeamOptions& options, int64_t first_sequence, int64_t max_tokens)
      : options_(options), first_(first_sequence), max_tokens_(max_tokens) {}

  bool done() const { return open_.empty(); }
  const Ids& best() const { return finished_.front().tokens; }

  // Chooses the next tokens of its sequences.
  void Advance(const Decoder& decoder, std::span<int32_t> tokens, std::span<int32_t> parents) {
    const int64_t length = std::ssize(open_.front().tokens) + 1;
    const double divisor =
        std::pow(length + std::ssize(options_.start) - 1, options_.length_penalty);
    std::vector<Hypothesis> next;
    int64_t rank = 0;
    for (const Candidate& candidate : BestCandidates(decoder)) {
      Hypothesis longer{open_[candidate.beam].tokens, candidate.score};
      if (candidate.token != options_.end) longer.tokens.push_back(candidate.token);
      if (candidate.token == options_.end || length == max_tokens_) {
        if (rank < options_.beams) Finish({std::move(longer.tokens), longer.score / divisor});
      } else if (std::ssize(next) < options_.beams) {
        tokens[first_ + next.size()] = candidate.token;
        parents[first_ + next.size()] = static_cast<int32_t>(first_ + candidate.beam);
        next.push_back(std::move(longer));
      }
      ++rank;
    }
    open_ = std::move(next);
    if (!done() && std::ssize(finished_) == options_.beams &&
        open_.front().score / divisor <= finished_.back().score)
      open_.clear();
  }

 private:
  // Twice as many as beams, so that enough are left however many of them end. The best is first.
  std::vector<Candidate> BestCandidates(const Decoder& decoder) const {
    std::vector<Candidate> best;
    for (int32_t beam = 0; beam < std::ssize(open_); ++beam) {
      const std::span logits = decoder.logits(first_ + beam);
      const double base = open_[beam].score - decoder.LogSum(first_ + beam);
      for (int32_t token = 0; token < std::ssize(logits); ++token) {
        const double score = base + logits[token];
        if (std::ssize(best) == 2 * options_.beams) {
          if (score <= best.back().score) continue;
          best.pop_back();
        }
        best.insert(std::ranges::upper_bound(best, score, std::greater(), &Candidate::score),
                    {score, beam, token});
      }
    }
    return best;
  }

  void Finish(Hypothesis hypothesis) {
    const auto place =
        std::ranges::upper_bound(finished_, hypothesis.score, std::greater(), &Hypothesis::score);
    finished_.insert(place, std::move(hypothesis));
    if (std::ssize(finished_) > options_.beams) finished_.pop_back();
  }

  const BeamOptions& options_;
  const int64_t first_;
  const int64_t max_tokens_;
  std::vector<Hypothesis> open_ = {{}};  // By sequence, with their log-probabilities.
  std::vector<Hypothesis> finished_;     // The best is first.
};

}  // namespace

StatusOr<std::vector<Ids>> SearchBeams(Decoder& decoder, std::span<const Ids> sources,
                                       const BeamOptions& options) {
  const int64_t room = decoder.model().positions - std::ssize(options.start) + 1;
  std::vector<Beams> searches;
  searches.reserve(sources.size());
  int64_t max_steps = 0;
  for (const Ids& source : sources) {
    const int64_t token_limit =
        std::min(room, options.max_tokens > 0 ? options.max_tokens : 2 * std::ssize(source) + 10);
    max_steps = std::max(max_steps, token_limit);
    searches.emplace_back(options, std::ssize(searches) * options.beams, token_limit);
  }
  Ids tokens(sources.size() * options.beams, options.end);
  Ids parents(tokens.size());
  HS_RETURN_IF_ERROR(decoder.Begin(options.start, std::ssize(tokens), max_steps, sources));
  while (true) {
    // The sequences of a search that is done go on idly, so that the batch keeps its shape.
    std::iota(parents.begin(), parents.end(), 0);
    for (Beams& search : searches) {
      if (!search.done()) search.Advance(decoder, tokens, parents);
    }
    if (std::ranges::all_of(searches, &Beams::done)) break;
    HS_RETURN_IF_ERROR(decoder.Step(tokens, parents));
  }
  std::vector<Ids> translations(sources.size());
  std::ranges::transform(searches, translations.begin(), &Beams::best);
  return translations;
}

std::vector<std::vector<int64_t>> BatchByLength(std::span<const int64_t> lengths,
                                                const Model& model, const BeamOptions& options) {
  // These bound the logits, and the cache.
  const int64_t beams = options.beams;
  const int64_t max_sequences =
      std::min({int64_t{160}, (8 << 20) / model.vocabulary, options.max_sentences * beams});
  constexpr int64_t kMaxTokens = 8192;
  std::vector<int64_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t index) { return std::pair(lengths[index], index); });
  std::vector<std::vector<int64_t>> batches;
  for (const int64_t index : order) {
    const int64_t sequences = batches.empty() ? 0 : (std::ssize(batches.back()) + 1) * beams;
    if (batches.empty() || sequences > max_sequences || sequences * lengths[index] > kMaxTokens)
      batches.emplace_back();
    batches.back().push_back(index);
  }
  return batches;
}

}  // namespace halfstep
