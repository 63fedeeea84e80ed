#pragma once

#include <gmock/gmock.h>
#include <zlib.h>

#include "tests/support/files.h"
#include "tests/support/status.h"
#include "tests/worker/text_fixture.h"
#include "worker/data/corpus.h"
#include "worker/data/objectives.h"

namespace halfstep::testing {

// Opens files in a folder of its own as a job's training data.
class Data : public ::testing::Test {
 protected:
  StatusOr<std::unique_ptr<Dataset>> Open(std::vector<std::string> patterns, int64_t length,
                                          int64_t vocabulary = 400,
                                          std::vector<std::string> targets = {}) {
    options_.sequence_length = length;
    options_.vocabulary = vocabulary;
    findings_ = {};
    HS_ASSIGN_OR_RETURN(
        examples_,
        OpenCorpus(options_, {"data.train", std::move(patterns), std::move(targets)}, findings_));
    return ApplyObjective(options_, examples_);
  }

  static HostBatch All(const Dataset& data, uint64_t key = 0) {
    HostBatch batch;
    int64_t targets = 0;
    for (int64_t i = 0; i < data.size(); ++i) {
      Must(data.Append(i, ChildKey(key, i), batch));
      targets += data.CountTargets(i);
    }
    EXPECT_EQ(targets, std::ssize(batch.targets));
    return batch;
  }

  std::string TextOf(const std::vector<int32_t>& ids) const {
    std::string text;
    for (const int32_t id : ids) text += (*options_.codec)->tokenizer.PieceOf(id);
    return text;
  }
  // Every sample's tokens, a bar, then every sample's targets.
  std::string Dump(const Dataset& data) const {
    return TextOf(All(data).tokens.ids) + "|" + TextOf(All(data).targets);
  }

  Path WriteGzip(const Path& name, const std::string& content) const {
    gzFile file = gzopen((folder_.path() / name).c_str(), "wb");
    gzwrite(file, content.data(), content.size());
    gzclose(file);
    return folder_.path() / name;
  }

  TemporaryFolder folder_;
  DataOptions options_{
      .sandbox = {folder_.path()}, .codec = FixtureCodec(""), .cache = folder_.path() / "cache"};
  SharedExamples examples_;
  CorpusFindings findings_;
};

}  // namespace halfstep::testing
