// Reads a tokenizer.json. Its `truncation` and `padding` are settings of a call, and are left
// aside.

#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <charconv>

#include "common/json_text.h"
#include "worker/tokenizer/tokenizer.h"

namespace halfstep::text {

class TokenizerFile {
 public:
  using Json = nlohmann::json;

  StatusOr<Tokenizer> Read(const Json& json) {
    const auto section = [&](const char* key) { return json.value(key, Json()); };
    HS_RETURN_IF_ERROR(ReadNormalizers(section("normalizer"), made_.normalizers_));
    HS_RETURN_IF_ERROR(ReadSplitters(section("pre_tokenizer"), made_.splitters_));
    HS_RETURN_IF_ERROR(ReadModel(json.at("model")));
    HS_RETURN_IF_ERROR(ReadDecoder(section("decoder")));
    HS_RETURN_IF_ERROR(ReadAddedTokens(section("added_tokens")));
    HS_RETURN_IF_ERROR(ReadFrames(section("post_processor")));
    return std::move(made_);
  }

 private:
  static constexpr int64_t kMaxIds = 1 << 24;

  StatusOr<int32_t> Admit(const Json& id) {
    if (!id.is_number_unsigned() || id >= kMaxIds)
      return Invalid("it has the id {}, but ids are from 0 to {}", id.dump(), kMaxIds - 1);
    made_.pieces_.resize(std::max(made_.pieces_.size(), id.get<size_t>() + 1));
    made_.special_.resize(made_.pieces_.size());
    return id.get<int32_t>();
  }

  Status ReadModel(const Json& model) {
    // Early files name no type.
    const std::string type = model.value("type", model.contains("merges")        ? "BPE"
                                                 : model.at("vocab").is_object() ? "WordPiece"
                                                                                 : "Unigram");
    if (type != "BPE" && type != "WordPiece") return Unsupported("model", type);
    const bool byte_level = made_.splitters_.byte_level;
    if (byte_level && type != "BPE") return Unsupported("model", type + " with ByteLevel");
    for (const auto& [token, number] : model.at("vocab").items()) {
      HS_ASSIGN_OR_RETURN(const int32_t id, Admit(number));
      const std::string& piece = made_.pieces_[id] = byte_level ? BytesOfToken(token) : token;
      // An added token of plain spaces must not take the place of the one that spells them.
      if (const auto [entry, is_new] = made_.vocabulary_->try_emplace(piece, id); piece != token)
        entry->second = id;
    }
    HS_ASSIGN_OR_RETURN(made_.model_, type == "BPE" ? ReadBpe(model, made_.vocabulary_, byte_level)
                                                    : ReadWordPiece(model, made_.vocabulary_));
    return OkStatus();
  }

  Status ReadAddedTokens(const Json& tokens) {
    for (const Json& token : tokens) {
      HS_ASSIGN_OR_RETURN(const int32_t id, Admit(token.at("id")));
      std::string content = token.at("content");
      made_.added_[content] = id;
      made_.added_ids_.insert(id);
      made_.pieces_[id] = spaces_words_ ? " " + content : content;
      made_.special_[id] = token.value("special", false);
      const bool normalized = token.value("normalized", !made_.special_[id]);
      for (size_t i = 0; normalized && i < made_.normalizers_.size(); ++i)
        HS_RETURN_IF_ERROR(made_.normalizers_[i](content, Place::kLater));
      (normalized ? made_.normalized_tokens_ : made_.raw_tokens_)
          .Add(content, {id, token.value("single_word", false), token.value("lstrip", false),
                         token.value("rstrip", false)});
    }
    return OkStatus();
  }

  void ReplaceInPieces(const std::string& from, const std::string& to) {
    for (std::string& piece : made_.pieces_) absl::StrReplaceAll({{from, to}}, &piece);
  }

  void DecodeBytePieces() {
    for (std::string& piece : made_.pieces_) {
      unsigned char byte = 0;
      if (piece.size() == 6 && piece.starts_with("<0x") && piece.ends_with('>') &&
          std::from_chars(&piece[3], &piece[5], byte, 16).ptr == &piece[5])
        piece.assign(1, static_cast<char>(byte));
    }
  }

  void SpaceWords(const std::string& prefix, bool joins_stops) {
    made_.drops_first_space_ = spaces_words_ = true;
    for (std::string& piece : made_.pieces_) {
      const bool is_stop = joins_stops && piece.find_first_of(".?!,") == 0;
      if (!prefix.empty() && piece.starts_with(prefix)) {
        piece.erase(0, prefix.size());
      } else if (!is_stop) {
        piece.insert(0, " ");
      }
    }
  }

  // Each of these works token by token, so it is done once, to the pieces.
  Status ReadDecoder(const Json& decoder) {
    if (decoder.is_null()) {
      if (!made_.splitters_.byte_level) SpaceWords("", /*joins_stops=*/false);
      return OkStatus();
    }
    const std::string type = decoder.at("type");
    if (type == "Sequence") {
      for (const Json& part : decoder.at("decoders")) HS_RETURN_IF_ERROR(ReadDecoder(part));
    } else if (type == "Metaspace") {
      ReplaceInPieces(decoder.at("replacement"), " ");
      made_.drops_first_space_ = decoder.value("add_prefix_space", true) &&
                                 decoder.value("prepend_scheme", "always") != "never";
    } else if (type == "Replace" && decoder.at("pattern").contains("String")) {
      ReplaceInPieces(decoder.at("pattern").at("String"), decoder.at("content"));
    } else if (type == "Strip" && decoder.at("content") == " " && decoder.at("start") <= 1 &&
               decoder.at("stop") == 0) {
      made_.drops_first_space_ = decoder.at("start") == 1;
    } else if (type == "ByteFallback") {
      DecodeBytePieces();
    } else if (type == "WordPiece") {
      SpaceWords(decoder.value("prefix", "##"), decoder.value("cleanup", true));
    } else if (type != "ByteLevel" && type != "Fuse") {
      return Unsupported("decoder", type);
    }
    return OkStatus();
  }

  StatusOr<Tokenizer::Frame> ReadTemplate(const Json& processor, const char* key) {
    using Slot = Tokenizer::Slot;
    Tokenizer::Frame frame;
    for (const Json& item : processor.at(key)) {
      const Json& part = item.at(item.contains("Sequence") ? "Sequence" : "SpecialToken");
      const int32_t type = part.at("type_id");
      if (type != 0 && type != 1)
        return Unsupported("post_processor's type_id", std::to_string(type));
      if (item.contains("Sequence")) {
        frame.push_back({part.at("id") == "A" ? Slot::kFirstText : Slot::kSecondText, type});
        continue;
      }
      for (const Json& number :
           processor.at("special_tokens").at(part.at("id").get<std::string>()).at("ids")) {
        HS_ASSIGN_OR_RETURN(const int32_t id, Admit(number));
        frame.push_back({id, type});
      }
    }
    if (std::ranges::count(frame, Slot::kFirstText, &Slot::id) == 1) return frame;
    return Unsupported("post_processor's template", "without its text once");
  }

  Status ReadFrames(const Json& processor) {
    using Slot = Tokenizer::Slot;
    if (processor.is_null()) return OkStatus();
    const std::string type = processor.at("type");
    if (type == "Sequence") {
      for (const Json& part : processor.at("processors")) HS_RETURN_IF_ERROR(ReadFrames(part));
    } else if (type == "TemplateProcessing") {
      HS_ASSIGN_OR_RETURN(made_.single_frame_, ReadTemplate(processor, "single"));
      HS_ASSIGN_OR_RETURN(made_.pair_frame_, ReadTemplate(processor, "pair"));
    } else if (type == "BertProcessing" || type == "RobertaProcessing") {
      HS_ASSIGN_OR_RETURN(const int32_t first, Admit(processor.at("cls").at(1)));
      HS_ASSIGN_OR_RETURN(const int32_t last, Admit(processor.at("sep").at(1)));
      made_.pair_frame_ = made_.single_frame_ = {{first}, {Slot::kFirstText}, {last}};
      const int32_t second = type == "BertProcessing" ? 1 : 0;
      if (second == 0) made_.pair_frame_.push_back({last});
      made_.pair_frame_.insert(made_.pair_frame_.end(),
                               {{Slot::kSecondText, second}, {last, second}});
    } else if (type != "ByteLevel") {
      return Unsupported("post_processor", type);
    }
    return OkStatus();
  }

  Tokenizer made_;
  bool spaces_words_ = false;
};

StatusOr<Tokenizer> Tokenizer::Parse(std::string_view json) {
  const StatusOr<nlohmann::json> parsed = ParseJsonObject(json);
  if (!parsed.ok()) return Invalid("it {}", Message(parsed.status()));
  return FromJson(*parsed);
}

StatusOr<Tokenizer> Tokenizer::FromJson(const nlohmann::json& json) {
  try {
    return TokenizerFile().Read(json);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view why = error.what();
    return Invalid("it is not a tokenizer.json: {}", why.substr(why.find("] ") + 2));
  }
}

}  // namespace halfstep::text
