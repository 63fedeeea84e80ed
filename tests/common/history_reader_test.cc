#include "common/report/history_reader.h"

#include "common/spec/json.h"
#include "tests/support/files.h"
#include "tests/support/status.h"

namespace halfstep {
namespace {

namespace pb = google::protobuf;

// Gives a field a value that is not its default, and likewise all the fields within it.
void Set(const pb::FieldDescriptor* field, pb::Message& message) {
  const pb::Reflection& set = *message.GetReflection();
  switch (field->cpp_type()) {
    case pb::FieldDescriptor::CPPTYPE_INT32:
      return set.SetInt32(&message, field, 3);
    case pb::FieldDescriptor::CPPTYPE_INT64:
      return set.SetInt64(&message, field, int64_t{1} << 40);
    case pb::FieldDescriptor::CPPTYPE_DOUBLE:
      return set.SetDouble(&message, field, 0.1);
    case pb::FieldDescriptor::CPPTYPE_BOOL:
      return set.SetBool(&message, field, true);
    case pb::FieldDescriptor::CPPTYPE_STRING:
      return field->is_repeated() ? set.AddString(&message, field, "c")
                                  : set.SetString(&message, field, "a \"b\"");
    case pb::FieldDescriptor::CPPTYPE_ENUM:
      return set.SetEnumValue(&message, field, 2);
    default:
      pb::Message& inner = field->is_repeated() ? *set.AddMessage(&message, field)
                                                : *set.MutableMessage(&message, field);
      for (int i = 0; i < inner.GetDescriptor()->field_count(); ++i)
        Set(inner.GetDescriptor()->field(i), inner);
  }
}

TEST(HistoryReader, ReadsEveryFieldOfEveryEventHoweverTheFileWasSaved) {
  std::string text = "\xef\xbb\xbf";
  std::vector<std::string> expected;
  const pb::OneofDescriptor& kinds = *v1::Event::descriptor()->FindOneofByName("kind");
  for (int i = 0; i < kinds.field_count(); ++i) {
    v1::Event event;
    Set(kinds.field(i), event);
    expected.push_back(event.DebugString());
    text += HistoryLine(event) + "\r\n\r\n";
  }
  const testing::TemporaryFolder folder;
  std::vector<std::string> actual;
  testing::Must(
      ReadHistoryFile(folder.Write("history.jsonl", text + R"({"event": "att)"),
                      [&](const v1::Event& event) { actual.push_back(event.DebugString()); }));
  EXPECT_EQ(actual, expected);
}

TEST(HistoryReader, NamesTheLineThatIsWrong) {
  const testing::TemporaryFolder folder;
  for (const std::string& line : {std::string(R"({"event": "attempt", "step": "7"})"),
                                  std::string("[]"), std::string(100'000, '[')}) {
    EXPECT_THAT(
        ReadHistoryFile(folder.Write("history.jsonl", "\n" + line + "\n"), [](const v1::Event&) {}),
        testing::IsRefusedWith("line 2"));
  }
}

}  // namespace
}  // namespace halfstep
