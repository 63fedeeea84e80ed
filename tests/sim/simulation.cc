#include "tests/sim/simulation.h"

#include <array>
#include <list>

#include "common/spec/words.h"
#include "tests/sim/node.h"
#include "tests/support/specs.h"

namespace halfstep::sim {
namespace {

using coordinator::Cluster;
using coordinator::Context;

constexpr int kSteps = 28;
constexpr int kQuietSteps = 100;  // Within which a straggler must be named.
constexpr absl::Duration kStorm = absl::Seconds(25);
constexpr absl::Duration kPatience = absl::Minutes(10);

// What a storm may do. The milder ones promise more.
enum class Weather : uint8_t {
  kCalm,
  kCoordinatorDies,  // No step is redone.
  kOneSurvives,      // No step is redone: all but one worker come and go.
  kQuiet,            // No step is redone: one worker is slow, and another miscalculates.
  kDrains,           // No step is redone: any worker goes, but with notice.
  kOneByOne,         // No step is redone: a sharded job loses workers, one at a time.
  kCorruption,       // No worker goes, since it could take the evidence with it.
  kAnything,
};

std::vector<std::string> ChooseJobs(World& world, Weather weather) {
  std::vector<std::string> jobs(weather == Weather::kAnything && world.Chance(40) ? 2 : 1);
  for (std::string& job : jobs) {
    // One at a time, since the order of a call's arguments is open.
    std::array<int64_t, 9> rolls = {1000, 2, 3, 8, 8, 6, 2, 3, 12};
    for (int64_t& roll : rolls) roll = world.Below(roll);
    // A split state may not outlive one worker, and a lone shard has no copy to be compared with.
    const int64_t stages = weather != Weather::kOneSurvives && world.Chance(35) ? 2 : 1;
    const bool has_copies = weather == Weather::kOneByOne || weather == Weather::kCorruption;
    const bool shards =
        weather == Weather::kOneByOne || (weather != Weather::kOneSurvives && world.Chance(35));
    const bool sets_copies = shards && (weather == Weather::kCorruption || world.Chance(40));
    if (!has_copies) world.fewest_shards = 1 + static_cast<int>(world.Below(4));
    job = fmt::format(
        "seed: {} steps: {} batch {{size: 6 micro_size: 1}} data {{valid: 'v'}} schedule {{kind: "
        "'cosine'}} loss_scale {{policy: '{}' window: 3}} checkpoint {{keep: {} every_steps: {}}} "
        "validate {{every_steps: {}}} workers {{compare_every_steps: {} min: {} stall_seconds: 12 "
        "pipeline_stages: {} shard_optimizer: {} {} audit_every_steps: {}}} spikes {{action: "
        "'{}' patience: 2}}",
        rolls[0], weather == Weather::kQuiet ? kQuietSteps : kSteps,
        rolls[1] == 0 ? "torch" : "adaptive", rolls[2] + 1, rolls[3], rolls[4], rolls[5],
        stages *
            (weather == Weather::kCorruption ? 3 : rolls[6] + (weather == Weather::kQuiet ? 2 : 1)),
        stages, shards, sets_copies ? "shard_copies: 2" : "", rolls[8],
        std::array{"report", "skip", "rollback"}[rolls[7]]);
    job += fmt::format(" priority: {}", rolls[0] % 5 / 3);
  }
  return jobs;
}

class Simulation {
 public:
  Simulation(World& world, Weather weather, const std::vector<std::string>& jobs)
      : world_(world), weather_(weather), daemon_(world) {
    for (const std::string& job : jobs) {
      v1::SubmitJobRequest request;
      *request.mutable_spec() = testing::SpecWith(job);
      fleet_ =
          std::max<size_t>(fleet_, request.spec().workers().min() + StagesOf(request.spec()) - 1);
      // Enough for the default to keep two copies of each shard.
      if (weather == Weather::kOneByOne ||
          (request.spec().workers().shard_optimizer() && request.spec().seed() % 2 == 0))
        fleet_ = std::max<size_t>(
            fleet_, int64_t{4} * StagesOf(request.spec()) + request.spec().seed() % 3);
      while (nodes_.size() < fleet_) Spawn();
      steps_ = request.spec().steps();
      stages_ = StagesOf(request.spec());
      request.set_folder(jobs_.emplace_back(fmt::format("job-{}", jobs_.size() + 1)));
      daemon_.Handle([&](Cluster& cluster, Context& context) {
        HS_CHECK(cluster.Submit(context, request).ok());
      });
    }
  }

  void Run(Summary& summary) {
    counts_ = &summary.counts;
    world_.stormy = weather_ != Weather::kCalm;
    if (weather_ == Weather::kQuiet) world_.straggler = "";
    const absl::Duration lull = absl::Milliseconds(300) + world_.UpTo(absl::Seconds(4));
    for (absl::Duration time; world_.stormy && (time += world_.UpTo(lull)) < kStorm;)
      world_.After(time, [this] { Strike(); });
    world_.After(world_.stormy ? kStorm : absl::ZeroDuration(), [this] { Heal(); });
    while (!done_) {
      world_.Step();
      Referee::Require(world_.now() < absl::UnixEpoch() + kPatience,
                       "the jobs did not finish after healing");
    }
    for (const std::string& job : jobs_) Review(job);
  }

 private:
  void Spawn(std::string name = "") {
    if (name.empty()) name = fmt::format("w{}", nodes_.size());
    nodes_.emplace_back(world_, daemon_, collectives_, name);
  }

  std::vector<Node*> Living() {
    std::vector<Node*> living;
    for (Node& node : nodes_) {
      if (node.alive()) living.push_back(&node);
    }
    return living;
  }

  template <typename Request, typename Response>
  void Order(StatusOr<Response> (Cluster::*command)(Context&, const Request&),
             const std::string& text) {
    Request request;
    testing::MergeText(text, request);
    world_.Trace([&] { return request.GetTypeName() + " " + text; });
    daemon_.Handle([&](Cluster& cluster, Context& context) {
      (cluster.*command)(context, request).IgnoreError();
    });
  }

  void Strike() {
    const std::vector<Node*> living = Living();
    if (living.empty() || (world_.Chance(10) && living.size() < fleet_ + 2)) return Spawn();
    Node& node = *living[world_.Below(std::ssize(living))];
    // Once, since two workers that are wrong alike at the same time would vouch for each other.
    if (world_.straggler != "" && world_.straggler != node.name() && miscalculator_.empty() &&
        world_.Chance(weather_ == Weather::kQuiet      ? 30
                      : weather_ == Weather::kAnything ? 5
                                                       : 0)) {
      miscalculator_ = node.name();
      return node.Miscalculate();
    }
    if (weather_ == Weather::kQuiet) return;
    if (weather_ == Weather::kOneByOne) return HarmIfCovered(node);
    if (world_.Chance(weather_ == Weather::kCoordinatorDies ? 70 : 15) &&
        weather_ != Weather::kOneSurvives) {
      const bool with_machine = world_.Chance(50);
      return daemon_.Doom(with_machine, world_.UpTo(absl::Seconds(2)));
    }
    if (weather_ == Weather::kCorruption) {
      if (corruptions_++ < coordinator::kMaxDivergences) node.Corrupt();
    } else if (world_.Chance(weather_ == Weather::kCoordinatorDies ? 100 : 25)) {
      Command(node);
    } else if (weather_ != Weather::kOneSurvives || &node != &nodes_.front()) {
      Harm(node);
    }
  }

  // Kills or freezes a worker, unless the job has yet to make up for the one before.
  void HarmIfCovered(Node& node) {
    if (victim_ != nullptr && (victim_->frozen() || (!victim_->alive() && IsMember(*victim_))))
      return;
    const v1::GenerationEvent* generation = nullptr;
    for (const v1::Event* event : daemon_.store().History(jobs_.front())) {
      if (event->has_generation()) generation = &event->generation();
      if (event->has_lost_shard()) generation = nullptr;
    }
    if (generation == nullptr || generation->shard_copies() < 2) return;
    victim_ = &node;
    world_.Trace([&] { return "harm to " + node.name(); });
    if (world_.Chance(25)) return node.Freeze(world_.UpTo(absl::Seconds(8)));
    node.Kill();
    world_.After(world_.UpTo(absl::Seconds(5)), [this] { Spawn(); });
  }

  bool IsMember(const Node& node) {
    const v1::Job& job = **daemon_.cluster()->jobs().Get(jobs_.front());
    return std::ranges::count(job.workers(), node.name()) > 0;
  }

  void Harm(Node& node) {
    const absl::Duration spell = world_.UpTo(absl::Seconds(20));
    const int64_t harm = weather_ == Weather::kDrains ? 1 : world_.Below(8);
    world_.Trace([&] {
      return fmt::format("harm {} to {} for {}", harm, node.name(), absl::FormatDuration(spell));
    });
    if (harm <= 1) {
      harm == 0 ? node.Kill() : node.Drain();
      // A namesake that comes first is taken for the same worker, back without its state.
      const bool namesake = weather_ != Weather::kDrains && world_.Chance(50);
      world_.After(spell / 8, [this, name = namesake ? node.name() : ""] { Spawn(name); });
    }
    if (harm == 2) node.Freeze(spell);
    if (harm == 3) node.Hang(spell * 2);
    if (harm == 4) node.Partition(spell);
    if (harm == 5) node.BreakStream();
    if (harm == 6 && weather_ == Weather::kAnything) {
      world_.volume.full = true;
      world_.After(spell / 3, [this] { world_.volume.full = false; });
    }
    if (harm == 7 && weather_ == Weather::kAnything) node.SpoilData();
  }

  // None of them changes what the model is to learn.
  void Command(const Node& node) {
    const std::string& id = jobs_[world_.Below(std::ssize(jobs_))];
    const std::string job = fmt::format("job: '{}' ", id);
    const int64_t command = world_.Below(weather_ == Weather::kAnything      ? 7
                                         : weather_ == Weather::kOneSurvives ? 2
                                                                             : 5);
    if (command == 0) Order(&Cluster::Checkpoint, job);
    if (command == 1) Order(&Cluster::Export, job);
    if (command == 2) Order(&Cluster::Pause, job);
    if (command == 3)
      Order(&Cluster::Cancel,
            fmt::format("{} skip_checkpoint: {}", job, world_.bug == Bug::kCancelsAtOnce));
    if (command == 4)
      Order(&Cluster::Update,
            fmt::format("{} amendment {{set {{workers {{max: {}}}}}}}", job, 2 + world_.Below(4)));
    if (command == 5) world_.referee.OnGivenUp(id);
    if (command == 5) Order(&Cluster::Cancel, job + "skip_checkpoint: true");
    if (command == 6) Order(&Cluster::Cordon, fmt::format("worker: '{}'", node.name()));
    if (command >= 2) world_.After(world_.UpTo(absl::Seconds(3)), [this] { ResumeStopped(); });
  }

  // Returns whether all have succeeded.
  bool ResumeStopped() {
    size_t succeeded = 0;
    for (const std::string& id : jobs_) {
      if (daemon_.cluster() == nullptr) break;
      const StatusOr<const v1::Job*> job = daemon_.cluster()->jobs().Get(id);
      Referee::Require(job.ok(), "a job that was acknowledged is gone");
      const v1::JobState state = (*job)->state();
      // A storm may use up the patience that a job has with workers that keep dying.
      Referee::Require(state != v1::JOB_STATE_FAILED ||
                           (*job)->reason().find("keep dying") != std::string::npos ||
                           (*job)->reason() == "the data was changed" ||
                           (*job)->reason().find("the disk is full") != std::string::npos,
                       "{} failed: {}", id, (*job)->reason());
      succeeded += state == v1::JOB_STATE_SUCCEEDED ? 1 : 0;
      if (state != v1::JOB_STATE_SUCCEEDED && HasStopped(state))
        Order(&Cluster::Resume, fmt::format("job: '{}'", id));
    }
    return succeeded == jobs_.size();
  }

  // As an operator and Kubernetes would, again and again.
  void Heal() {
    world_.stormy = false;
    if (daemon_.cluster() != nullptr) {
      const v1::ListWorkersResponse list = daemon_.cluster()->ListWorkers();
      for (const v1::Worker& worker : list.workers()) {
        if (worker.cordoned())
          Order(&Cluster::Cordon, fmt::format("worker: '{}' lift: true", worker.name()));
      }
    }
    if (Living().size() < fleet_) Spawn();
    done_ = ResumeStopped();
    world_.After(absl::Seconds(1), [this] { Heal(); });
  }

  void Review(const std::string& job) {
    const Volume::Folder* model = world_.volume.Find(JobFolder{"/volume/" + job}.model());
    Referee::Require(model != nullptr && model->files.at("model").step == steps_,
                     "the model is not the last step's");
    const Weights& last = model->files.at("model");
    Referee::Require(last == world_.referee.course().at({job, steps_}).back(),
                     "the model is from a course that was rolled back");
    const std::vector<const v1::Event*> history = daemon_.store().History(job);
    const int64_t redone = Referee::CheckHistory(history);
    Referee::Require(redone == 0 || weather_ >= Weather::kCorruption, "{} steps were lost", redone);
    for (const v1::Event* event : history) {
      if (event->state().reason() == "the data was changed") ++(*counts_)["failure"];
      if (event->has_rollback()) ++(*counts_)["rollback"];
      if (event->rollback().reason().find("only copy") != std::string::npos)
        ++(*counts_)["lost part"];
      if (event->has_divergence())
        ++(*counts_)[event->divergence().repaired() ? "repair" : "divergence"];
      if (event->attempt().has_cause()) ++(*counts_)[WordFor(event->attempt().verdict())];
      if (event->warning().has_kind()) ++(*counts_)[WordFor(event->warning().kind())];
      if (event->has_command()) ++(*counts_)[event->command().command()];
    }
    ReviewQuietFaults(history);
    if (weather_ == Weather::kOneByOne) ReviewCopies(history);
  }

  void ReviewCopies(std::span<const v1::Event* const> history) const {
    v1::GenerationEvent generation;
    for (const v1::Event* event : history) {
      if (event->has_generation()) generation = event->generation();
      Referee::Require(!event->has_attempt() || generation.shard_copies() >= 2 ||
                           generation.workers() < 4 * stages_,
                       "the job trains while a shard has one copy among {} workers",
                       generation.workers());
    }
  }

  void ReviewQuietFaults(std::span<const v1::Event* const> history) {
    bool has_straggler = false;
    for (const v1::Event* event : history) {
      if (event->lost_shard().copies_left() > 0) ++(*counts_)["lost copy"];
      if (event->rollback().has_passed_over()) ++(*counts_)["spike rollback"];
      if (event->has_frozen_worker()) ++(*counts_)["frozen"];
      if (event->warning().message().find("no room for two") != std::string::npos)
        ++(*counts_)["no room"];
      if (event->has_spike()) ++(*counts_)["spike"];
      if (event->has_miscalculation()) ++(*counts_)[event->miscalculation().action()];
      for (const std::string& name : event->miscalculation().workers())
        Referee::Require(name == miscalculator_, "{} was blamed, and is healthy", name);
      if (!event->has_straggler()) continue;
      has_straggler = true;
      ++(*counts_)["straggler"];
      Referee::Require(event->straggler().worker() == world_.straggler,
                       "{} was called slow, and is not", event->straggler().worker());
    }
    Referee::Require(has_straggler || weather_ != Weather::kQuiet, "the straggler was not named");
  }

  World& world_;
  const Weather weather_;
  Daemon daemon_;
  Collectives collectives_;
  std::list<Node> nodes_;
  std::vector<std::string> jobs_;
  std::map<std::string, int64_t>* counts_ = nullptr;
  int64_t steps_ = 0;
  int stages_ = 1;
  const Node* victim_ = nullptr;  // The latest.
  std::string miscalculator_;
  size_t fleet_ = 3;
  int corruptions_ = 0;
  bool done_ = false;
};

}  // namespace

Summary Simulate(uint64_t seed, Bug bug, bool traces) {
  World world(seed, bug, traces);
  const auto weather = static_cast<Weather>(std::min<int64_t>(7, 1 + world.Below(10)));
  const std::vector<std::string> jobs = ChooseJobs(world, weather);
  world.Trace([&] {
    return fmt::format("weather {}: {}", static_cast<int>(weather), fmt::join(jobs, " and "));
  });
  Summary summary;
  try {
    World calm(0, Bug::kNone, false);
    Summary ignored;
    Simulation(calm, Weather::kCalm, jobs).Run(ignored);
    world.referee.Expect(calm.referee.course());
    Simulation(world, weather, jobs).Run(summary);
  } catch (const std::runtime_error& violation) {
    summary.violation = violation.what();
  }
  return summary;
}

}  // namespace halfstep::sim
