// Tokenizers, chat templates and BLEU, against what tests/fixtures/make_text.py recorded.

#include "tests/worker/text_fixture.h"
#include "worker/engine/generate/bleu.h"

namespace halfstep::testing {
namespace {

using Json = nlohmann::ordered_json;
using Ids = std::vector<int32_t>;

Json ReadExpected(const Path& name) {
  return Json::parse(Must(ReadFile(Fixtures() / "text" / name, 1 << 20)));
}

Ids IdsOf(const text::Codec& codec, const std::string& text) {
  Ids ids;
  Must(text::Encoder(codec.tokenizer).Encode(text, ids));
  return ids;
}

class Tokenizers : public ::testing::TestWithParam<std::string> {};

TEST_P(Tokenizers, GiveTheIdsOfHuggingFace) {
  const auto codec = FixtureCodec(GetParam());
  const Json expected = ReadExpected(GetParam() + "/expected.json");
  for (const Json& one : expected["texts"])
    EXPECT_EQ(IdsOf(*codec, one["text"]), one["ids"].get<Ids>()) << one["text"];
  EXPECT_EQ(codec->tokenizer.Decode(expected["texts"][1]["ids"].get<Ids>()),
            expected["decoded"].get<std::string>());

  Json pair = {{"ids", Json::array()}, {"types", Json::array()}};
  for (const auto& [id, type] : codec->tokenizer.pair_frame()) {
    for (const int32_t token :
         id >= 0 ? Ids{id}
                 : IdsOf(*codec, id == text::Tokenizer::Slot::kFirstText ? "loss" : "scale")) {
      pair["ids"].push_back(token);
      pair["types"].push_back(type);
    }
  }
  EXPECT_EQ(pair, expected["pair"]);

  text::Encoder encoder(codec->tokenizer);
  for (const Json& one : expected["chats"]) {
    EXPECT_EQ(Must(Must(codec->chat).Encode(one["chat"], encoder)).ids, one["ids"].get<Ids>());
    EXPECT_EQ(Must(codec->chat->Prompt(one["chat"])), one["prompt"].get<std::string>());
  }
}

INSTANTIATE_TEST_SUITE_P(All, Tokenizers, ::testing::ValuesIn(kFixtureTokenizers),
                         [](const auto& entry) { return entry.param; });

TEST(TokenizerFiles, APartThatIsNotSupportedIsRefusedByName) {
  for (
      const auto& [change, fault] : std::vector<std::pair<std::string, std::string>>{
          {R"({"model": {"type": "Unigram"}})", "its model Unigram is not supported"},
          {R"({"model": {"dropout": 0.1}})", "its model's dropout is not supported"},
          {R"({"model": {"merges": ["no such"]}})", "not in its vocabulary"},
          {R"({"model": {"vocab": {"a": -1}}})", "the id -1"},
          {R"({"normalizer": {"type": "Precompiled"}})",
           "its normalizer Precompiled is not supported"},
          {R"({"pre_tokenizer": {"type": "UnicodeScripts"}})",
           "its pre_tokenizer UnicodeScripts is not supported"},
          {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}, "behavior": "Isolated"}})",
           "cannot be compiled"},
          {R"({"decoder": {"type": "CTC"}})", "its decoder CTC is not supported"},
          {R"({"added_tokens": [3]})", "is not a tokenizer.json"}}) {
    Json json = ReadExpected("chatml/tokenizer.json");
    json.merge_patch(Json::parse(change));
    EXPECT_THAT(text::Tokenizer::Parse(json.dump()), IsRefusedWith(fault));
  }
}

TEST(ChatTemplates, WhatIsNotSupportedOrIsEndlessIsRefused) {
  const auto render = [](const std::string& source) -> StatusOr<text::Template::Output> {
    HS_ASSIGN_OR_RETURN(const text::Template parsed, text::Template::Parse(source));
    return parsed.Render(Json::object());
  };
  EXPECT_THAT(render("{% macro f() %}"), IsRefusedWith("\"macro\" is not supported"));
  EXPECT_THAT(render("{{ [] | selectattr('a') }}"), IsRefusedWith("selectattr is not supported"));
  EXPECT_THAT(render("{{ raise_exception('no') }}"), IsRefusedWith("no"));
  EXPECT_THAT(render("{{ " + std::string(5000, '(') + " }}"), IsRefusedWith("nested too deeply"));
  const std::string loop = "{% set n = namespace(v='a') %}{% for i in range(9999) %}";
  EXPECT_THAT(render(loop + "{% for j in range(9999) %}{% endfor %}{% endfor %}"),
              IsRefusedWith("too many steps"));
  EXPECT_THAT(render(loop + "{% set n.v = n.v + n.v %}{% endfor %}"),
              IsRefusedWith("too long a text"));
  EXPECT_THAT(render(loop + "{% set n.v = [n.v] %}{% endfor %}"), IsRefusedWith("too deeply"));
}

TEST(BleuScore, IsThatOfSacreBleu) {
  const Json expected = ReadExpected("bleu.json");
  for (const Json& line : expected["words"])
    EXPECT_EQ(SplitForBleu(line[0].get<std::string>()), line[1].get<std::vector<std::string>>());
  for (const Json& corpus : expected["corpora"]) {
    NgramCounts counts;
    for (size_t i = 0; i < corpus["references"].size(); ++i)
      CountNgrams(SplitForBleu(corpus["hypotheses"][i].get<std::string>()),
                  SplitForBleu(corpus["references"][i].get<std::string>()), counts);
    EXPECT_NEAR(Bleu(counts), corpus["bleu"].get<double>(), 1e-9) << corpus["hypotheses"];
  }
}

}  // namespace
}  // namespace halfstep::testing
