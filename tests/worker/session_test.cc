// Replays the files of tests/scenarios, whose format docs/worker-protocol.md describes.

#include "worker/agent/session.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "common/overloaded.h"
#include "tests/support/files.h"

namespace halfstep::protocol {
namespace {

std::string NameOfTask(const worker::v1::TaskId& task) {
  return fmt::format("{}.{}", task.generation(), task.sequence());
}

worker::v1::TaskId ReadTask(std::istream& words) {
  int64_t generation = 0;
  int64_t sequence = 0;
  char dot = 0;
  words >> generation >> dot >> sequence;
  worker::v1::TaskId id;
  id.set_job_id("job-1");
  id.set_generation(generation);
  id.set_sequence(sequence);
  return id;
}

std::string DescribeEffects(const std::vector<Effect>& effects) {
  std::vector<std::string> texts;
  texts.reserve(effects.size());
  for (const Effect& effect : effects) {
    texts.push_back(std::visit(
        Overloaded{
            [](const Settle& settle) { return "settle " + NameOfTask(settle.decision.task()); },
            [](const Run& run) { return "run " + NameOfTask(run.plan.id()); },
            [](const Reply& reply) { return "reply " + NameOfTask(reply.report.task()); },
            [](const Leave& /*leave*/) { return std::string("leave"); },
            [](const Drop& /*drop*/) { return std::string("drop"); }},
        effect));
  }
  return fmt::format("{}", fmt::join(texts, ", "));
}

worker::v1::Directive ReadDirective(const std::string& event) {
  worker::v1::Directive directive;
  std::istringstream parts(event);
  for (std::string part, verb; std::getline(parts, part, ',');) {
    std::istringstream words(part);
    words >> verb;
    const worker::v1::TaskId task = ReadTask(words);
    if (verb == "apply" || verb == "retry") {
      *directive.mutable_decision()->mutable_task() = task;
      directive.mutable_decision()->set_verdict(verb == "apply" ? v1::VERDICT_APPLY
                                                                : v1::VERDICT_RETRY);
    } else if (verb == "release") {
      directive.set_release(task.job_id());
      directive.set_released_generation(task.generation());
    } else if (verb == "form") {
      *directive.mutable_plan()->mutable_id() = task;
      directive.mutable_plan()->mutable_form()->set_keep_replica(part.find("keep") !=
                                                                 std::string::npos);
    } else {
      EXPECT_EQ(verb, "train");
      *directive.mutable_plan()->mutable_id() = task;
      directive.mutable_plan()->mutable_train();
    }
  }
  return directive;
}

// Gives the session one event, and returns what came of it.
std::string Play(Session& session, const std::string& event) {
  std::istringstream words(event);
  std::string verb;
  words >> verb;
  if (verb == "disconnect") return DescribeEffects(session.OnDisconnected());
  if (verb == "hello") {
    const std::optional<worker::v1::RejoinInfo> kept = session.rejoin_info();
    return kept ? "kept " + NameOfTask(kept->task()) +
                      (kept->holds_gradient() ? " with gradient" : "")
                : "";
  }
  if (verb != "finish" && verb != "fail")
    return DescribeEffects(session.OnDirective(ReadDirective(event)));
  worker::v1::Report report;
  *report.mutable_task() = ReadTask(words);
  if (verb == "fail") {
    report.mutable_error();
  } else if (report.task().sequence() == 1) {
    report.mutable_formed();
  } else {
    report.mutable_trained();
  }
  return DescribeEffects(session.OnFinished(report));
}

TEST(Session, GivesTheEffectsOfEveryScenario) {
  int events = 0;
  for (const auto& entry : std::filesystem::directory_iterator(
           std::filesystem::canonical(testing::Fixtures()).parent_path() / "scenarios")) {
    Session session;
    std::ifstream file(entry.path());
    for (std::string line; std::getline(file, line);) {
      if (line.empty() || line.starts_with('#')) continue;
      const size_t arrow = line.find("=>");
      ASSERT_NE(arrow, std::string::npos) << line;
      EXPECT_EQ(Play(session, line.substr(0, arrow)), line.substr(std::min(line.size(), arrow + 3)))
          << entry.path().filename() << ": " << line;
      ++events;
    }
  }
  EXPECT_GT(events, 50);
}

}  // namespace
}  // namespace halfstep::protocol
