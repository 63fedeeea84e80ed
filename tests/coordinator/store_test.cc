#include "coordinator/store/store.h"

#include "common/spec/json.h"
#include "coordinator/store/history_file.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace halfstep::coordinator {
namespace {

using testing::FailsWith;
using testing::Must;

const std::string kId = "job'; DROP TABLE jobs; --";

std::vector<AppendEvent> AppliedSteps(int64_t count) {
  std::vector<AppendEvent> events(count, {kId});
  for (int64_t i = 0; i < count; ++i) {
    events[i].event.set_index(i + 1);
    events[i].event.mutable_attempt()->set_step(i + 1);
    events[i].event.mutable_attempt()->set_attempt(i + 1);
    events[i].event.mutable_attempt()->set_verdict(v1::VERDICT_APPLY);
  }
  return events;
}

TEST(Store, ALoadedJobIsAsFarOnAsItsHistory) {
  const testing::TemporaryFolder folder;
  store::v1::JobRecord record;
  record.mutable_job()->set_id(kId);
  worker::v1::ProgressRecord progress_record;
  store::v1::Cordons cordons;
  cordons.add_workers()->set_name("w1");
  {
    Store store = Must(Store::Open(folder.path()));
    Must(store.Write({.records = {{kId, record}}, .cordons = cordons}));
    for (const int64_t step : {1, 2}) {
      progress_record.mutable_state()->set_step(step);
      Must(store.Write({.progress_records = {{kId, progress_record}}}));
    }
    Must(store.Write({AppliedSteps(2500)}));
    EXPECT_THAT(Store::Open(folder.path()), FailsWith(StatusCode::kAborted, "another coordinator"));
  }
  const SavedState saved = Must(Must(Store::Open(folder.path())).Load());
  const v1::Job& job = saved.jobs.at(0).job();
  EXPECT_EQ(saved.progress_records.at(kId).state().step(), 2);
  EXPECT_EQ(saved.cordons.workers(0).name(), "w1");
  EXPECT_EQ(job.history_size(), 2500);
  EXPECT_EQ(job.progress().attempt(), 2500);
}

// A network file system cannot share the memory that such a file stands for.
TEST(Store, MapsNoIndexFileForItsWriteAheadLog) {
  const testing::TemporaryFolder folder;
  Store store = Must(Store::Open(folder.path()));
  Must(store.Write({AppliedSteps(3)}));
  EXPECT_TRUE(std::filesystem::exists(folder.path() / "coordinator.db-wal"));
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "coordinator.db-shm"));
}

TEST(Store, RefusesALaterFormatAndAFileThatIsNoDatabase) {
  const testing::TemporaryFolder folder;
  Must(Must(Database::Open(folder.path() / "coordinator.db")).Script("PRAGMA user_version = 99"));
  EXPECT_THAT(Store::Open(folder.path()), FailsWith(StatusCode::kFailedPrecondition, "format 99"));
  folder.Write("coordinator.db", std::string(5000, 'x'));
  EXPECT_THAT(Store::Open(folder.path()), FailsWith(StatusCode::kInternal, "not a database"));
}

TEST(HistoryFile, MendsATornFileAndKeepsAForeignOne) {
  const testing::TemporaryFolder folder;
  Store store = Must(Store::Open(folder.path()));
  const std::vector<AppendEvent> events = AppliedSteps(3);
  Must(store.Write({events}));
  std::string whole;
  for (const AppendEvent& appended : events) whole += HistoryLine(appended.event) + "\n";

  const Path path = folder.Write("history.jsonl", whole.substr(0, whole.size() / 2));
  Must(HistoryFile::Open(path, store, kId, 3));
  EXPECT_EQ(folder.Read("history.jsonl"), whole);
  Must(HistoryFile::Open(path, store, "another", 0));
  EXPECT_EQ(folder.Read("history.jsonl"), "");
  EXPECT_EQ(folder.Read("history.jsonl.1"), whole);
}

}  // namespace
}  // namespace halfstep::coordinator
