// A small model and its data, on one rank or several.
#pragma once

#include <csignal>
#include <deque>
#include <future>

#include "tests/worker/rank.h"
#include "worker/collectives/gloo_communicator.h"

namespace halfstep::testing {

// With dropout at all three kinds of place.
inline const nlohmann::json kConfig = {{"model_type", "gpt2"},
                                       {"n_layer", 3},
                                       {"n_embd", 18},
                                       {"n_head", 2},
                                       {"vocab_size", 23},
                                       {"n_positions", 20},
                                       {"initializer_range", 0.2}};

// Of unequal lengths, so that a mean of means would show.
inline ListedSequences SevenSequences() {
  std::vector<std::vector<int32_t>> sequences;
  for (const int length : {21, 2, 9, 14, 3, 21, 6}) {
    std::vector<int32_t>& tokens = sequences.emplace_back();
    for (int i = 0; i < length; ++i)
      tokens.push_back(static_cast<int32_t>(ChildKey(sequences.size(), i) % 23));
  }
  return ListedSequences(sequences);
}

// Runs `body` on a thread for each rank, connected over Gloo.
template <typename Body>
auto OnRanks(int size, const Body& body) {
  std::signal(SIGPIPE, SIG_IGN);
  std::deque<Rendezvous> stores;
  for (int rank = 0; rank < size; ++rank) {
    stores.emplace_back([&](const std::string& key, const std::string& value) {
      for (Rendezvous& store : stores) store.Deliver(key, value);
    });
  }
  using Result = decltype(body(std::unique_ptr<Communicator>()));
  std::vector<std::future<Result>> futures(size);
  for (int rank = 0; rank < size; ++rank) {
    futures[rank] = std::async(std::launch::async, [&, rank] {
      return body(Must(ConnectGloo(stores[rank], rank, size, "127.0.0.1", cpu::MakeBackend(1))));
    });
  }
  std::vector<Result> results(size);
  std::ranges::transform(futures, results.begin(), &std::future<Result>::get);
  return results;
}

inline worker::v1::Trained TrainAlone(Rank& rank, const worker::v1::TrainTask& task) {
  SoloCommunicator alone;
  worker::v1::Trained trained;
  Must(rank.trainer.Train(task, SevenSequences(), alone, trained));
  return trained;
}

}  // namespace halfstep::testing
