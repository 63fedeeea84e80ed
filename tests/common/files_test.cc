#include "tests/support/files.h"

#include "common/checked_file.h"
#include "common/checksum.h"
#include "common/process/address.h"
#include "common/safetensors.h"
#include "common/text.h"
#include "tests/support/status.h"

namespace halfstep::testing {
namespace {

TEST(Files, MovingIntoPlaceReplacesTheOldFolderWhole) {
  const TemporaryFolder folder;
  folder.Write("old/a", "1");
  folder.Write("new/b", "2");
  Must(MoveIntoPlace(folder.path() / "new", folder.path() / "old"));
  EXPECT_THAT(Must(ListFolder(folder.path())), ::testing::ElementsAre("old"));
  EXPECT_THAT(Must(ListFolder(folder.path() / "old")), ::testing::ElementsAre("b"));
}

TEST(CheckedFile, GivesTheBytesThatItFirstGaveOrAnError) {
  const TemporaryFolder folder;
  const std::string text(100'000, 'x');
  const Path path = folder.Write("text", text);
  const CheckedFile file = Must(CheckedFile::Open(Must(File::OpenToRead(path))));
  EXPECT_EQ(Must(file.ReadUpTo(0, 200'000)), text);
  const auto written = std::filesystem::last_write_time(path);
  folder.Write("text", text.substr(0, 50'000) + "y" + text.substr(50'001));
  std::filesystem::last_write_time(path, written);
  EXPECT_EQ(Must(file.ReadUpTo(10, 3)), "xxx");
  EXPECT_THAT(file.ReadUpTo(49'999, 3), FailsWith(StatusCode::kInvalidArgument, "was changed"));
  folder.Write("text", "");
  EXPECT_THAT(file.ReadUpTo(10, 3), FailsWith(StatusCode::kInvalidArgument, "was changed"));
  folder.Write("text", text);
  Must(ReplaceFile(folder.Write("other", "other"), path));
  EXPECT_EQ(Must(file.ReadUpTo(49'999, 3)), "xxx");
}

TEST(Files, ALockHasOneHolder) {
  const TemporaryFolder folder;
  {
    const File held = Must(File::Lock(folder.path() / "lock"));
    EXPECT_THAT(File::Lock(folder.path() / "lock"),
                FailsWith(StatusCode::kAborted, "another process"));
  }
  EXPECT_TRUE(File::Lock(folder.path() / "lock").ok());
}

TEST(Files, AnEndlessFileIsRefusedAtTheLimit) {
  EXPECT_THAT(ReadFile("/dev/zero", 1 << 20), IsRefusedWith("larger than the limit of 1.0 MiB"));
}

TEST(Checksum, IsXxh3) { EXPECT_EQ(Checksum().Hex(), "2d06800538d394c2"); }

TEST(Safetensors, ReadsBackWhatItWroteAcrossBlocks) {
  const TemporaryFolder folder;
  const std::vector<TensorInfo> tensors = {{"z", DType::kF16, {3}}, {"a", DType::kF32, {700, 500}}};
  const auto byte_at = [](size_t index, int64_t offset) {
    return static_cast<std::byte>((offset + index) % 251);
  };
  const WrittenFile written = Must(WriteSafetensors(
      folder.path() / "t", tensors, [&](size_t index, int64_t offset, std::span<std::byte> out) {
        for (std::byte& byte : out) byte = byte_at(index, offset++);
        return OkStatus();
      }));
  const SafetensorsReader reader = Must(SafetensorsReader::Open(folder.path() / "t"));
  EXPECT_EQ(written.checksum, Must(ChecksumOf(reader.file())));
  EXPECT_EQ(written.size_bytes, Must(reader.file().Size()));
  EXPECT_EQ(reader.entries().at("a").info.shape, tensors[1].shape);
  int64_t matching = 0;
  Must(reader.Read(reader.entries().at("a"), [&](int64_t offset, std::span<const std::byte> bytes) {
    for (const std::byte byte : bytes) matching += byte == byte_at(1, offset++) ? 1 : 0;
    return OkStatus();
  }));
  EXPECT_EQ(matching, 700 * 500 * 4);
}

TEST(Safetensors, NamesWhatIsWrongWithAHeader) {
  const TemporaryFolder folder;
  for (const auto& [header, fault] : std::vector<std::pair<std::string, std::string>>{
           {"[", "not a JSON object"},
           {R"({"t": 1})", "no `dtype`"},
           {R"({"t": {"dtype": "F64"}})", "F64 is not supported"},
           {R"({"t": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})",
            "other than sizes"},
           {R"({"t": {"dtype": "F32", "shape": [4611686018427387904], "data_offsets": [0, 0]}})",
            "too large"},
           {R"({"t": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", "do not match"},
           {R"({"t": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})", "cut short"}}) {
    const std::string length = static_cast<char>(header.size()) + std::string(7, '\0');
    EXPECT_THAT(SafetensorsReader::Open(folder.Write("t", length + header + "1234")),
                FailsWith(StatusCode::kDataLoss, fault));
  }
  EXPECT_THAT(SafetensorsReader::Open(folder.Write("t", "plain text")),
              FailsWith(StatusCode::kDataLoss, "not a safetensors file"));
}

TEST(Text, ControlCharactersAndBrokenUtf8AreEscapedAndTheRestIsKept) {
  EXPECT_EQ(Printable("Größe 模型 🙂"), "Größe 模型 🙂");
  EXPECT_EQ(Printable("a\x1b[2J\n\xc2\x9b\xff\xe2\x82"), R"(a\x1b[2J\x0a\xc2\x9b\xff\xe2\x82)");
  EXPECT_EQ(Abridge("ééééééé", 9), "é...é");
}

TEST(Address, ParsesHostsAndTellsLoopback) {
  EXPECT_EQ(Must(Address::Parse("[::1]:80")).ToString(), "[::1]:80");
  for (const char* local : {"127.0.0.2:0", "LocalHost:1", "[::1]:2"})
    EXPECT_TRUE(Must(Address::Parse(local)).IsLoopback());
  for (const char* open : {"0.0.0.0:1", "127.example.com:1", "[::]:1"})
    EXPECT_FALSE(Must(Address::Parse(open)).IsLoopback());
  for (const char* wrong : {"host", ":1", "host:65536", "host:1x", "http://host:1"}) {
    EXPECT_THAT(Address::Parse(wrong), IsRefusedWith("HOST:PORT"));
  }
}

}  // namespace
}  // namespace halfstep::testing
