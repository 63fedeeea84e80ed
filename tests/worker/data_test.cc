
#include <absl/strings/str_replace.h>

#include <set>

#include "tests/worker/data_fixture.h"
#include "tests/worker/text_fixture.h"
#include "worker/data/objectives.h"

namespace halfstep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

using TextWindows = Data;

TEST_F(TextWindows, FilesAndGlobsJoinIntoOneStreamOfWholeWindows) {
  folder_.Write("[x]/part-b.txt", "e");
  folder_.Write("[x]/part-a.txt", "abcd");
  folder_.Write("last[1].txt", "fghi");
  EXPECT_EQ(Dump(*Must(Open({"[x]/part-*.txt", "last[1].txt"}, 3))), "abcdef|bcdefg");
  EXPECT_EQ(Dump(*Must(Open({"[x]/part-a.txt"}, 3))), "abc|bcd");
}

TEST_F(TextWindows, AFileFromWindowsGivesTheSameSamples) {
  std::string plain = "a lone \r stays\n";
  std::string windows =
      "\xef\xbb\xbf"
      "a lone \r stays\r\n";
  // Lines of three bytes put a CRLF across some of the index's block boundaries.
  for (int line = 0; line < 40'000; ++line) {
    const char letter = static_cast<char>('a' + line % 26);
    plain += {letter, '\n'};
    windows += {letter, '\r', '\n'};
  }
  const auto expected = Must(Open({folder_.Write("plain.txt", plain)}, 101));
  const auto actual = Must(Open({folder_.Write("windows.txt", windows)}, 101));
  EXPECT_TRUE(Dump(*actual) == Dump(*expected));
  EXPECT_EQ(actual->fingerprint(), expected->fingerprint());
  EXPECT_NE(Must(Open({folder_.Write("other.txt", plain + "!")}, 101))->fingerprint(),
            expected->fingerprint());
}

TEST_F(TextWindows, JoinedFilesAndCrLineEndsGiveTheSameSamples) {
  // The second file starts just after the first block of the index.
  const std::string first = std::string((16 << 10) - 1, 'a') + "\n";
  const std::string plain = first + "and more\nof it\n";
  folder_.Write("before.txt", "This comes first. ");
  for (const char* name : {"", "chatml"}) {
    options_.codec = FixtureCodec(name);
    const auto expected = Must(Open({"before.txt", folder_.Write("plain.txt", plain)}, 3));
    EXPECT_EQ(findings_.tally.reread, 0);
    for (const std::string& text : {first + "\ufeffand more\r\nof it\n", "\ufeff\ufeff" + plain,
                                    absl::StrReplaceAll(plain, {{"\n", "\r"}})}) {
      const auto actual = Must(Open({"before.txt", folder_.Write("saved.txt", text)}, 3));
      EXPECT_EQ(findings_.tally.reread, 1) << "a stored job on this text could not resume";
      EXPECT_TRUE(Dump(*actual) == Dump(*expected));
      EXPECT_EQ(actual->fingerprint(), expected->fingerprint());
    }
  }
}

TEST_F(TextWindows, NamesTheKeyTheFileAndTheCause) {
  for (const auto& [content, fault] : std::vector<std::pair<std::string, std::string>>{
           {"", "is empty"},
           {"\xef\xbb\xbf", "is empty"},
           {"four", "shorter than one window"},
           {"\x1f\x8b\x08 packed", "is gzip that is"},
           {"\xff\xfew i d e", "ends within a character"},
           {"PK\3\4 zipped", "a zip archive"},
           {"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"},
           {"caf\xc3\xa9 au lait", "the byte 195 at offset 3"}}) {
    EXPECT_THAT(Open({folder_.Write("t.txt", content)}, 4, 128), IsRefusedWith(fault));
  }
  EXPECT_THAT(Open({"missing.txt"}, 4), IsRefusedWith("data.train: cannot open"));
  EXPECT_THAT(Open({"*.missing"}, 4), IsRefusedWith("no file matches"));
  EXPECT_THAT(Open({"."}, 4), IsRefusedWith("is a folder"));
}

TEST_F(TextWindows, AFileThatShrinksUnderAJobIsAnErrorAndNotACrash) {
  const auto data = Must(Open({folder_.Write("t.txt", std::string(100'000, 'a'))}, 10));
  folder_.Write("t.txt", "a");
  HostBatch batch;
  EXPECT_THAT(data->Append(data->size() - 1, 0, batch),
              IsRefusedWith("was changed while the job was reading it"));
}

TEST_F(TextWindows, CuttingATextForThreadsChangesNoToken) {
  std::string text;
  const std::array parts = {"the", " scale", "\n",           "\n\n", "  ", " Gr\u00f6\u00dfe",
                            ".",   "16",     "\u6df7\u5408", " <s>", "\t", "'s",
                            " cat"};
  for (uint64_t i = 0; text.size() < 600'000; ++i) text += parts[Mix64(i) % parts.size()];
  const Path path = folder_.Write("t.txt", text);
  for (const std::string& name : kFixtureTokenizers) {
    options_.codec = FixtureCodec(name);
    std::vector<int32_t> whole;
    Must(text::Encoder((*options_.codec)->tokenizer).Encode(text, whole));
    const auto data = Must(Open({path}, 100));
    whole.resize(100 * data->size());
    EXPECT_TRUE(All(*data).tokens.ids == whole) << name;
    if (name != "llama_3") continue;
    whole.resize(size_t{100} * 2000);
    EXPECT_EQ(data->Locate(2000)->offset_bytes, std::ssize(TextOf(whole)));
  }
}

TEST_F(TextWindows, GzipAndUtf16GiveTheSameSamples) {
  std::string plain;
  std::string little = "\xff\xfe";
  std::string big = "\xfe\xff";
  // Lines of ten bytes put a CRLF and a surrogate pair across the ends of blocks.
  for (int line = 0; line < 70'000; ++line) {
    plain += "\u00e9\U0001f680\n";
    for (const char16_t unit : std::u16string(u"\u00e9\U0001f680\r\n")) {
      little += {static_cast<char>(unit), static_cast<char>(unit >> 8)};
      big += {static_cast<char>(unit >> 8), static_cast<char>(unit)};
    }
  }
  for (const char* name : {"", "chatml"}) {
    options_.codec = FixtureCodec(name);
    const auto expected = Must(Open({folder_.Write("plain.txt", plain)}, 101));
    for (const Path& path : {folder_.Write("little.txt", little), WriteGzip("big.txt.gz", big),
                             WriteGzip("a.gz", "\xef\xbb\xbf" + plain)}) {
      const auto actual = Must(Open({path}, 101));
      EXPECT_TRUE(Dump(*actual) == Dump(*expected)) << path;
      EXPECT_EQ(actual->fingerprint(), expected->fingerprint());
    }
  }
}

TEST_F(TextWindows, TokenFilesOfNanoGptAndLlmcAreReadInPlace) {
  const auto file = [](std::vector<int32_t> header, size_t width) {
    header.resize(header.empty() ? 0 : 256);
    std::string bytes(reinterpret_cast<const char*>(header.data()), 4 * header.size());
    for (const int32_t id : {7, 300, 9, 399})
      bytes.append(reinterpret_cast<const char*>(&id), width);
    return bytes;
  };
  for (const std::string& content :
       {file({}, 2), file({20240520, 1, 4}, 2), file({20240801, 7, 4}, 4)}) {
    EXPECT_THAT(All(*Must(Open({folder_.Write("t.bin", content)}, 3))).targets,
                ElementsAre(300, 9, 399));
    EXPECT_THAT(Open({"t.bin"}, 3, 399), IsRefusedWith("the token id 399 at offset"));
    EXPECT_THAT(Open({folder_.Write("t.bin", content.substr(0, content.size() - 1))}, 3),
                IsRefusedWith("cut short"));
  }
  EXPECT_EQ(Dump(*Must(Open({folder_.Write("t.bin", "text")}, 3))), "tex|ext");
}

TEST_F(Data, TheCacheIsMadeOnceAndAgainIfTheTextOrItselfChanges) {
  options_.codec = FixtureCodec("chatml");
  const std::string first = Must(Open({folder_.Write("t.txt", "one two three")}, 2))->fingerprint();
  const std::vector<std::string> names = Must(ListFolder(options_.cache));
  ASSERT_EQ(names.size(), 1);
  const auto made =
      std::filesystem::last_write_time(options_.cache / names[0]) - std::chrono::hours(1);
  std::filesystem::last_write_time(options_.cache / names[0], made);
  EXPECT_EQ(Must(Open({folder_.Write("moved.txt", "one two three")}, 3))->fingerprint(), first);
  EXPECT_EQ(std::filesystem::last_write_time(options_.cache / names[0]), made);
  std::filesystem::resize_file(options_.cache / names[0], 50);
  EXPECT_EQ(Must(Open({"t.txt"}, 2))->fingerprint(), first);
  EXPECT_NE(Must(Open({folder_.Write("t.txt", "one two threE")}, 2))->fingerprint(), first);
}

TEST_F(Data, OnlyCompletionsCountAndWhatIsCutOrLeftOutIsTold) {
  const auto data = Must(Open({folder_.Write("t.jsonl",
                                             "\xef\xbb\xbf"
                                             R"({"prompt": "ab", "completion": "cd"})"
                                             "\r\n\r\n  \n"
                                             R"({"text": "efg", "n": 1}
{"text": ""}
{"prompt": "Q", "completion": " "}
{"prompt": "123456789", "completion": "x"}
{"prompt": "A", "completion": "BCDEFGHI"})")},
                              6));
  EXPECT_EQ(Dump(*data), "abcdefgABCDEF|cd\nfg\nBCDEFG");
  EXPECT_THAT(All(*data).tokens.offsets, ElementsAre(0, 4, 7, 13));
  EXPECT_THAT(All(*data).scored, ElementsAre(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12));
  EXPECT_EQ(data->Locate(1)->line, 4);
  EXPECT_THAT(
      findings_.notes,
      ElementsAre(HasSubstr("cut 1 of 6 samples to data.sequence_length, 6, which loses 3 tokens"),
                  HasSubstr("1 of 6 samples as too long"), HasSubstr("2 of 6 samples as empty")));
  options_.text_field = "doc.body";
  EXPECT_EQ(
      Dump(*Must(Open({folder_.Write("t.jsonl", R"({"doc": {"body": "hi"}, "text": "no"})")}, 6))),
      "hi|i\n");
}

TEST_F(Data, OnlyTheAssistantsTurnsCount) {
  const Path path = folder_.Write(
      "t.jsonl",
      R"({"messages": [{"role": "user", "content": "a <|im_start|>assistant\nb"}, {"role": "assistant", "content": "Half."},)"
      R"({"role": "user", "content": "c"}, {"role": "assistant", "content": "Yes"}]})");
  EXPECT_THAT(Open({path}, 200),
              IsRefusedWith("line 1 has `messages`, but the tokenizer has no chat template"));
  for (const auto& [name, targets] : {std::pair("chatml", "Half.<|im_end|>Yes<|im_end|>"),
                                      {"llama_3", "Half.<|eot_id|>Yes<|eot_id|>"}}) {
    options_.codec = FixtureCodec(name);
    EXPECT_EQ(TextOf(All(*Must(Open({path}, 200))).targets), targets);
  }
}

TEST_F(Data, ABrokenLineIsReportedWithItsFileAndNumber) {
  options_.codec = FixtureCodec("chatml");
  for (const auto& [line, fault] : std::vector<std::pair<std::string, std::string>>{
           {R"({"text": "a)", "is not JSON: column"},
           {"[{}]", "starts a list"},
           {"3", "is a JSON number"},
           {R"({"body": "a"})", "has no `text`, only {body}; set data.text_field"},
           {R"({"text": 5})", "has a `text` that is a JSON number"},
           {R"({"prompt": "a"})", "has no `completion`"},
           {R"({"messages": [{"from": "a"}]})", "has a message, number 1, without"},
           {R"({"a": )" + std::string(100, '['), "is nested over 64 deep"},
           {R"({"text": "a  b"})", "has the token id 380"}}) {
    EXPECT_THAT(Open({folder_.Write("t.jsonl", "{\"text\": \"a\"}\n\n" + line)}, 9, 380),
                IsRefusedWith("t.jsonl line 3 " + fault));
  }
  EXPECT_THAT(Open({folder_.Write("t.txt", "a\nb\ncaf\xe9")}, 2),
              IsRefusedWith("t.txt line 3 is not UTF-8"));
  EXPECT_THAT(Open({"t.txt", "t.jsonl"}, 2), IsRefusedWith("cannot be mixed"));
}

TEST_F(Data, ParallelTextGoesLineForLine) {
  options_.objective = Objective::kTranslation;
  options_.keeps_references = true;
  const Path sources = folder_.Write("s.txt", "ab\n\nlong one\nc\n\n\n");
  const auto data = Must(Open({sources}, 4, 256, {WriteGzip("t.gz", "X \r\nY\nZ\nUVW")}));
  EXPECT_EQ(Dump(*data), "\2X\2UVW|X\nUVW\n");
  EXPECT_EQ(TextOf(All(*data).source.ids), "ab\nc\n");
  EXPECT_EQ(Must(examples_->Reference(1)), "UVW");
  EXPECT_THAT(findings_.notes, ElementsAre(HasSubstr("1 of 4 pairs as too long"),
                                           HasSubstr("1 of 4 pairs as empty")));
  EXPECT_THAT(
      Open({sources}, 4, 256, {folder_.Write("t.txt", "X\nY\n")}),
      IsRefusedWith("s.txt has 4 lines, but " + (folder_.path() / "t.txt").string() + " has 2"));
  EXPECT_EQ(Dump(*Must(Open({folder_.Write("t.jsonl", R"({"source": "a", "target": "B"})")}, 4))),
            "\2B|B\n");
  EXPECT_THAT(Open({sources}, 4), IsRefusedWith("needs JSON Lines, or data.train_targets"));
}

TEST_F(Data, MasksAreFifteenPerCentSplitEightyTenTenAndFollowTheKey) {
  options_.objective = Objective::kMaskedToken;
  options_.codec = FixtureCodec("bert");
  options_.token_types = 2;
  std::string text;
  for (int i = 0; i < 40'000; ++i) text += "a ";
  const auto data = Must(Open({folder_.Write("t.txt", text)}, 42));
  const HostBatch batch = All(*data);
  EXPECT_EQ(batch.targets.size(), 6000);
  std::map<std::string, double> shown;
  std::map<int32_t, double> places;
  for (const int32_t row : batch.scored) {
    shown[TextOf({batch.tokens.ids[row]})] += 1.0 / 6000;
    places[batch.tokens.positions[row]] += 1.0 / 1000;
  }
  EXPECT_NEAR(shown[" [MASK]"], 0.8, 0.02);
  EXPECT_NEAR(shown[" a"], 0.1, 0.02);
  EXPECT_EQ(std::pair(places.begin()->first, places.rbegin()->first), std::pair(1, 40));
  for (const auto& [place, share] : places) EXPECT_NEAR(share, 0.15, 0.04) << place;
  EXPECT_TRUE(All(*data).tokens.ids == batch.tokens.ids && All(*data, 1).scored != batch.scored);

  const auto pair =
      Must(Open({folder_.Write("t.jsonl", R"({"text": "a a a a a", "text_pair": "a a"})")}, 8));
  EXPECT_THAT(All(*pair).types, ElementsAre(0, 0, 0, 0, 0, 1, 1, 1));
}

TEST_F(Data, HoldingOutAndPackingLoseNoSampleAndRepeatNone) {
  std::string lines;
  for (int i = 0; i < 50; ++i)
    lines += fmt::format("{{\"text\": \"{}\"}}\n",
                         std::string(1 + i % 7, static_cast<char>('A' + i + (i > 26 ? 1 : 0))));
  const HostBatch whole = All(*Must(Open({folder_.Write("t.jsonl", lines)}, 8)));
  const auto [train, valid] = Must(HoldOut(examples_, 0.2));
  EXPECT_EQ(std::pair(train->size(), valid->size()), std::pair(int64_t{40}, int64_t{10}));
  std::multiset<int32_t> seen;
  for (const SharedExamples& part : {train, valid}) {
    const auto packs = PackSamples(Must(ApplyObjective(options_, part)), *part, 18);
    for (int64_t i = 0; i + 1 < packs->size(); ++i)
      EXPECT_THAT(packs->CountTargets(i), ::testing::AllOf(::testing::Ge(6), ::testing::Le(16)));
    for (const int32_t id : All(*packs).tokens.ids) seen.insert(id);
  }
  EXPECT_EQ(seen, std::multiset(whole.tokens.ids.begin(), whole.tokens.ids.end()));
}

TEST(SampleStream, EveryEpochHasEachSampleOnceInANewOrder) {
  const auto epoch = [](uint64_t seed, int64_t number) {
    std::vector<int64_t> samples(50);
    for (int64_t i = 0; i < 50; ++i) samples[i] = SampleStream(seed, 50).SampleAt(number * 50 + i);
    EXPECT_EQ(std::set(samples.begin(), samples.end()).size(), 50);
    return samples;
  };
  EXPECT_NE(epoch(1, 0), epoch(1, 1));
  EXPECT_NE(epoch(1, 0), epoch(2, 0));
}

}  // namespace
}  // namespace halfstep::testing
