#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "worker/tokenizer/pattern.h"
#include "worker/tokenizer/stages.h"
#include "worker/tokenizer/unicode.h"

namespace halfstep::text {
namespace {

bool IsAscii(std::string_view text) {
  return std::ranges::all_of(text, [](char byte) { return (byte & 0x80) == 0; });
}

Normalizer UnicodeForm(int options) {
  return [options](std::string& text, Place /*place*/) {
    if (IsAscii(text)) return OkStatus();
    uint8_t* mapped = nullptr;
    const utf8proc_ssize_t size =
        utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &mapped,
                     static_cast<utf8proc_option_t>(options | UTF8PROC_STABLE));
    if (size < 0) return Invalid("cannot normalise the text: {}", utf8proc_errmsg(size));
    text.assign(reinterpret_cast<const char*>(mapped), size);
    std::free(mapped);
    return OkStatus();
  };
}

// map(code, out) appends what is to stand for one character.
template <typename Map>
Normalizer ByCharacter(Map map) {
  return [map](std::string& text, Place /*place*/) {
    std::string out;
    out.reserve(text.size());
    for (size_t at = 0; at < text.size(); at += LengthOfCharacter(text[at]))
      map(FirstCharacter(std::string_view(text).substr(at)), out);
    text = std::move(out);
    return OkStatus();
  };
}

Normalizer LowerCase() {
  return ByCharacter([](int32_t code, std::string& out) {
    AppendCharacter(utf8proc_tolower(code), out);
    if (code == 0x130) AppendCharacter(0x307, out);  // The one letter that becomes two characters.
  });
}

Normalizer WithoutMarks(utf8proc_category_t last_category) {
  return ByCharacter([=](int32_t code, std::string& out) {
    const utf8proc_category_t category = utf8proc_category(code);
    if (category < UTF8PROC_CATEGORY_MN || category > last_category) AppendCharacter(code, out);
  });
}

void CleanCharacter(int32_t code, std::string& out) {
  const utf8proc_category_t category = utf8proc_category(code);
  const bool is_control =
      category >= UTF8PROC_CATEGORY_CC && code != '\t' && code != '\n' && code != '\r';
  if (!is_control && code != 0xfffd) AppendCharacter(IsWhiteSpace(code) ? ' ' : code, out);
}

void SetIdeographApart(int32_t code, std::string& out) {
  constexpr std::array<std::array<int32_t, 2>, 7> kBlocks = {{{0x3400, 0x4dbf},
                                                              {0x4e00, 0x9fff},
                                                              {0xf900, 0xfaff},
                                                              {0x20000, 0x2a6df},
                                                              {0x2a700, 0x2b81f},
                                                              {0x2b920, 0x2ceaf},
                                                              {0x2f800, 0x2fa1f}}};
  const bool apart = code >= kBlocks[0][0] && std::ranges::any_of(kBlocks, [&](const auto& block) {
                       return code >= block[0] && code <= block[1];
                     });
  if (apart) out += ' ';
  AppendCharacter(code, out);
  if (apart) out += ' ';
}

void AddBertNormalizers(const nlohmann::json& json, std::vector<Normalizer>& normalizers) {
  const bool lowers = json.value("lowercase", true);
  const nlohmann::json strips = json.value("strip_accents", nlohmann::json());
  if (json.value("clean_text", true)) normalizers.push_back(ByCharacter(&CleanCharacter));
  if (json.value("handle_chinese_chars", true))
    normalizers.push_back(ByCharacter(&SetIdeographApart));
  if (strips.is_null() ? lowers : strips.get<bool>())
    normalizers.insert(normalizers.end(),
                       {UnicodeForm(UTF8PROC_DECOMPOSE), WithoutMarks(UTF8PROC_CATEGORY_MN)});
  if (lowers) normalizers.push_back(LowerCase());
}

StatusOr<Normalizer> ReadNormalizer(const std::string& type, const nlohmann::json& json) {
  const std::map<std::string, int> forms = {{"NFC", UTF8PROC_COMPOSE},
                                            {"NFD", UTF8PROC_DECOMPOSE},
                                            {"NFKC", UTF8PROC_COMPOSE | UTF8PROC_COMPAT},
                                            {"NFKD", UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT}};
  if (forms.contains(type)) return UnicodeForm(forms.at(type));
  if (type == "Lowercase") return LowerCase();
  if (type == "StripAccents") return WithoutMarks(UTF8PROC_CATEGORY_ME);
  if (type == "Prepend") {
    return [prefix = json.at("prepend").get<std::string>()](std::string& text, Place place) {
      if (!text.empty() && place != Place::kContinued) text.insert(0, prefix);
      return OkStatus();
    };
  }
  if (type == "Strip") {
    return [start = json.value("strip_left", true), end = json.value("strip_right", true)](
               std::string& text, Place place) {
      const std::string_view kept = start && place != Place::kContinued ? TrimStart(text) : text;
      text = std::string(end ? TrimEnd(kept) : kept);
      return OkStatus();
    };
  }
  if (type != "Replace") return Unsupported("normalizer", type);
  HS_ASSIGN_OR_RETURN(Pattern pattern, Pattern::Read(json.at("pattern")));
  return [pattern = std::move(pattern), content = json.at("content").get<std::string>()](
             std::string& text, Place /*place*/) {
    std::string out;
    Status status = pattern.Cut(text, [&](std::string_view run, bool matches) {
      out += matches ? content : run;
      return OkStatus();
    });
    text = std::move(out);
    return status;
  };
}

}  // namespace

Status ReadNormalizers(const nlohmann::json& json, std::vector<Normalizer>& normalizers) {
  if (json.is_null()) return OkStatus();
  const std::string type = json.at("type");
  if (type == "Sequence") {
    for (const nlohmann::json& part : json.at("normalizers"))
      HS_RETURN_IF_ERROR(ReadNormalizers(part, normalizers));
  } else if (type == "BertNormalizer") {
    AddBertNormalizers(json, normalizers);
  } else {
    HS_ASSIGN_OR_RETURN(normalizers.emplace_back(), ReadNormalizer(type, json));
  }
  return OkStatus();
}

}  // namespace halfstep::text
