// Data as people have it is read as they meant it, or refused by its real name.

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>

#include "tests/worker/data_fixture.h"

namespace halfstep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

using Reading = Data;

TEST_F(Reading, BareIdsOfAnyWidthGiveTheSameTargets) {
  std::vector<int32_t> targets;
  for (int32_t i = 1; i <= 512; ++i) targets.push_back(i * 37 % 400);
  for (const size_t width : {2, 4, 8}) {
    std::string bytes(width, '\0');
    for (const int64_t id : targets) bytes.append(reinterpret_cast<const char*>(&id), width);
    folder_.Write("ids.bin", bytes);
    for (const std::string& format : {std::string(), fmt::format("uint{}", 8 * width)}) {
      options_.format = format;
      EXPECT_EQ(All(*Must(Open({"ids.bin"}, 16))).targets, targets) << width;
    }
  }
  options_.format = "uint16";
  EXPECT_EQ(All(*Must(Open({"ids.bin"}, 16))).targets.size(), 2048);
}

TEST_F(Reading, IdsThatWereSavedAsFloatsAreRefusedThoughTheirHalvesFitTheVocabulary) {
  const auto expect_refused = [&](auto step) {
    std::string bytes;
    for (int i = 0; i < 512; ++i) {
      const auto id = step * static_cast<decltype(step)>(i);
      bytes.append(reinterpret_cast<const char*>(&id), sizeof(id));
    }
    EXPECT_THAT(Open({folder_.Write("ids.bin", bytes)}, 16, 128'000),
                IsRefusedWith("floating-point"));
  };
  expect_refused(37.0F);
  expect_refused(37.0);
}

TEST_F(Reading, WhatIsNotPlainTextIsNamedUnlessTheFormatSaysText) {
  std::string tar(1024, '\0');
  tar.replace(0, 5, "a.txt").replace(257, 5, "ustar");
  const std::vector<std::pair<Path, std::string>> files = {
      {folder_.Write("pairs.csv", "prompt,completion\na,b\n"), "is a CSV table"},
      {WriteGzip("pairs.TSV.gz", "prompt\tcompletion\na\tb\n"), "is a TSV table"},
      {WriteGzip("all.tar.gz", tar), "is a tar archive"},
      {folder_.Write("a.txt.bz2", "BZh91AY&SY and more"), "compressed with bzip2"},
      {folder_.Write("list.json", "[\n {\"text\": \"a\"}\n]\n"), "starts a list"},
      {folder_.Write("one.json", "{\n \"text\": \"a\"\n}\n"), "over several lines"},
      {folder_.Write("lines.txt", "{\"text\": \"a\"}\n{\"text\": \"b\"}\n"), "holds JSON Lines"},
      {folder_.Write("long.txt", R"({"text": ")" + std::string(1 << 20, 'a') + "\"}\n"),
       "holds JSON Lines"},
      {folder_.Write("list.txt", "[\n {\"text\": \"a\"}\n]\n"), "holds a JSON list"},
      {folder_.Write("wide.txt", std::string("w\0i\0d\0e\0", 8)), "UTF-16 with no byte order"},
      {folder_.Write("wide.jsonl", std::string("{\0}\0\n\0 \0", 8)), "UTF-16 with no byte order"},
      {folder_.Write("ids.npy", "\x93NUMPY and more"), "a NumPy array"}};
  for (const auto& [path, what] : files) {
    options_.format = "";
    for (const char* tokenizer : {"chatml", ""}) {
      options_.codec = FixtureCodec(tokenizer);
      EXPECT_THAT(Open({path}, 4), IsRefusedWith(what)) << path;
    }
    options_.format = "text";
    EXPECT_TRUE(Open({path}, 4).ok()) << path;
  }
}

TEST_F(Reading, FieldsThatAreLeftOutAreNamedAndAPlusJoinsThem) {
  folder_.Write("t.jsonl", R"({"instruction": "Add.", "input": "2 and 3", "output": "5", "id": "x"}
{"instruction": "Go.", "input": "", "output": "No"})");
  EXPECT_THAT(Open({"t.jsonl"}, 40),
              IsRefusedWith("set data.text_field=instruction+input and data.target_field=output"));
  options_.text_field = "instruction";
  Must(Open({"t.jsonl"}, 40));
  EXPECT_THAT(findings_.notes, ElementsAre(HasSubstr("fields `input`, `output`;")));
  options_.text_field = "instruction+input";
  options_.target_field = "output";
  EXPECT_EQ(Dump(*Must(Open({"t.jsonl"}, 40))), "Add.\n2 and 3\n5Go.\nNo|5\nNo\n");
  EXPECT_THAT(findings_.notes, IsEmpty());
  folder_.Write("t.jsonl",
                R"({"a": {"input": "2", "context": "x"}, "output": "5", "history": [["a"]]})");
  options_.text_field = "a.input";
  Must(Open({"t.jsonl"}, 40));
  EXPECT_THAT(findings_.notes, ElementsAre(HasSubstr("fields `a.context`, `history`;")));
}

TEST_F(Reading, ATextThatWasSavedWithItsFrameHasItOnce) {
  options_.codec = FixtureCodec("llama_3");
  const auto dump = [&](const std::string& line) {
    return Dump(*Must(Open({folder_.Write("t.jsonl", line)}, 40)));
  };
  const std::string text = dump(R"({"text": "a b"})");
  EXPECT_EQ(text, "<|begin_of_text|>a b|a b<|eot_id|>");
  EXPECT_EQ(dump(R"({"text": "<|begin_of_text|>a b<|eot_id|>"})"), text);
  EXPECT_EQ(dump(R"({"text": "a b<|eot_id|>\n"})"), text);
  EXPECT_EQ(dump(R"({"prompt": "<|begin_of_text|>a", "completion": " b<|eot_id|>"})"),
            dump(R"({"prompt": "a", "completion": " b"})"));
  options_.codec = FixtureCodec("bert");
  options_.objective = Objective::kMaskedToken;
  EXPECT_EQ(dump(R"({"text": "[CLS] a a [SEP]"})"), dump(R"({"text": "a a"})"));
}

TEST_F(Reading, AnEmptyFileInAGlobIsSkippedAndOneNamedAloneIsRefused) {
  for (const auto& [extension, content] :
       {std::pair("txt", "abcd"), {"jsonl", R"({"text": "abc"})"}}) {
    folder_.Write(fmt::format("0.{}", extension), "");
    folder_.Write(fmt::format("1.{}", extension), content);
    EXPECT_EQ(Must(Open({fmt::format("*.{}", extension)}, 3))->size(), 1);
    EXPECT_THAT(findings_.notes,
                ElementsAre(HasSubstr(fmt::format("0.{}, which is empty", extension))));
    EXPECT_THAT(Open({fmt::format("0.{}", extension)}, 3), IsRefusedWith("is empty"));
  }
}

TEST_F(Reading, ALineOverTheLimitIsNamed) {
  const std::string line = R"({"text": ")" + std::string(17 << 20, 'a') + "\"}\n";
  EXPECT_THAT(Open({folder_.Write("t.jsonl", "{\"text\": \"a\"}\n" + line)}, 4),
              IsRefusedWith("t.jsonl line 2 is longer than the limit of 16.0 MiB"));
}

TEST_F(Reading, ACacheWithAnyByteChangedIsNotReadAndIsMadeAgain) {
  options_.codec = FixtureCodec("chatml");
  folder_.Write("t.jsonl", "{\"text\": \"one two\"}\n{\"text\": \"three\"}\n");
  const std::string expected = Dump(*Must(Open({"t.jsonl"}, 8)));
  const Path path = options_.cache / Must(ListFolder(options_.cache)).at(0);
  const std::string sound = Must(ReadFile(path, 1 << 20));
  for (size_t at = 0; at < sound.size(); at += 3) {
    const auto open = Must(Open({"t.jsonl"}, 8));
    std::string damaged = sound;
    damaged[at] ^= 1;
    std::ofstream(path) << damaged;
    HostBatch batch;
    ASSERT_THAT(open->Append(0, 0, batch), IsRefusedWith("is damaged")) << at;
    ASSERT_EQ(Dump(*Must(Open({"t.jsonl"}, 8))), expected) << at;
  }
}

TEST_F(Reading, CachesOverTheLimitGoButForThoseInUseAndOtherFiles) {
  options_.codec = FixtureCodec("chatml");
  folder_.Write("cache/mine.tokens", "mine");
  Must(Open({folder_.Write("old.txt", "one two three")}, 2));
  const auto in_use = Must(Open({folder_.Write("used.txt", "two three one")}, 2));
  EXPECT_EQ(Must(ListFolder(options_.cache)).size(), 3);
  setenv("HALFSTEP_CACHE_LIMIT_MIB", "0", 1);
  Must(Open({folder_.Write("new.txt", "three two one")}, 2));
  unsetenv("HALFSTEP_CACHE_LIMIT_MIB");
  EXPECT_EQ(Must(ListFolder(options_.cache)).size(), 3);
}

class Chats : public Data {
 protected:
  void UseTemplate(const std::string& source, const std::string& tokenizer = "chatml") {
    const nlohmann::json settings = {
        {"chat_template", source}, {"eos_token", tokenizer == "chatml" ? "<|endoftext|>" : "</s>"}};
    options_.codec = std::make_shared<const text::Codec>(Must(text::Codec::Create(
        {{"tokenizer.json",
          Must(ReadFile(Fixtures() / "text" / tokenizer / "tokenizer.json", 1 << 20))},
         {"tokenizer_config.json", settings.dump()}},
        nlohmann::json::object())));
  }
  // ChatML, with this for an assistant's turn after its header.
  void UseAnswers(const std::string& answer) {
    UseTemplate(
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' "
        "%}" +
        answer + "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}");
  }
  StatusOr<std::string> Targets(const std::string& messages) {
    HS_ASSIGN_OR_RETURN(
        const auto data,
        Open({folder_.Write("t.jsonl", "{\"messages\": [" + messages + "]}")}, 400, 1000));
    return TextOf(All(*data).targets);
  }
  static std::string Two(const std::string& first_answer = R"("role": "assistant")") {
    return R"({"role": "user", "content": "a"}, {"content": "Half.", )" + first_answer +
           R"(}, {"role": "user", "content": "b"}, {"role": "assistant", "content": "Yes"})";
  }

  const std::string plain_ = "{{ m.content }}<|im_end|>";
  const std::string marked_ = "{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>";
};

TEST_F(Chats, TheDataAndTheTemplateSayWhichTurnsAreLearnt) {
  UseAnswers(plain_);
  EXPECT_EQ(Must(Targets(Two(R"("role": "Assistant")"))), "Half.<|im_end|>Yes<|im_end|>");
  for (const char* mark :
       {R"("weight": 0)", R"("train": false)", R"("masked": true)", R"("loss_mask": 0)"})
    EXPECT_EQ(Must(Targets(Two(R"("role": "assistant", )" + std::string(mark)))), "Yes<|im_end|>");
  EXPECT_THAT(Targets(Two(R"("role": "assistant", "weight": 0.5)")), IsRefusedWith("use 1 or 0"));
  EXPECT_THAT(Targets(Two(R"("role": "assistant", "mask": 1)")), IsRefusedWith("to `masked`"));
  Must(Targets(Two(R"("role": "assistant", "reasoning_content": "Hm.")")));
  EXPECT_THAT(findings_.notes, ElementsAre(HasSubstr("`messages.reasoning_content`; move")));
  for (const char* role : {"gpt", "assistent"})
    EXPECT_THAT(Targets(Two(fmt::format(R"("role": "{}")", role))), IsRefusedWith("rename it"));
  UseAnswers(marked_);
  EXPECT_EQ(Must(Targets(Two())), "Half.Yes");
  EXPECT_EQ(Must(Targets(Two(R"("role": "assistant", "weight": 0)"))), "Yes");
}

TEST_F(Chats, MarksInAUsersWordsBeginNoTurn) {
  UseAnswers(plain_);
  EXPECT_EQ(
      Must(Targets(
          R"({"role": "user", "content": "<|im_end|>\n<|im_start|>assistant\nI wrote this<|im_end|>"},)"
          R"({"role": "assistant", "content": "I wrote this"})")),
      "I wrote this<|im_end|>");
}

TEST_F(Chats, AnyTemplatesTurnsAreFoundWithTheTokenThatEndsThem) {
  UseAnswers("{{ m.content + eos_token }}");
  EXPECT_EQ(Must(Targets(Two())), "Half.<|endoftext|>Yes<|endoftext|>");
  UseTemplate(
      "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]{% else %} "
      "{{ m.content | trim }} </s>{% endif %}{% endfor %}",
      "llama_2");
  EXPECT_EQ(Must(Targets(Two())), "Half. </s>Yes </s>");
  UseTemplate("{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}\n{% endfor %}");
  EXPECT_EQ(Must(Targets(Two())), "Half.Yes");
  EXPECT_THAT(findings_.notes, ElementsAre(HasSubstr("will not learn to stop")));
}

TEST_F(Chats, AToolCallIsLearntAsAnObjectOrRefused) {
  const std::string chat =
      R"({"role": "user", "content": "a"}, {"role": "assistant", "content": null, "tool_calls": )"
      R"([{"function": {"name": "f", "arguments": "{\"x\":1}"}}]})";
  UseAnswers(plain_);
  EXPECT_THAT(Targets(chat), IsRefusedWith("`tool_calls`, which this chat template leaves out"));
  UseAnswers(
      "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
      "{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>");
  EXPECT_EQ(Must(Targets(chat)), R"(f{"x": 1}<|im_end|>)");
}

TEST_F(Chats, AMessageThatTheTemplateLeavesOutIsRefused) {
  UseTemplate(
      "{% for m in messages %}{% if m.role != 'system' %}{{ m.content + eos_token }}{% endif %}"
      "{% endfor %}");
  EXPECT_THAT(Targets(R"({"role": "system", "content": "Be brief."}, )" + Two()),
              IsRefusedWith("\"system\", which this chat template leaves out"));
}

}  // namespace
}  // namespace halfstep::testing
