#include "common/text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

namespace halfstep {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replace, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

// The length of the UTF-8 character that `text` starts with, or 0.
size_t CharacterLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  if (lead < 0xc0 || lead >= 0xf8) return 0;
  const size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  if (text.size() < length) return 0;
  uint32_t code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = (code << 6) | (next & 0x3f);
  }
  // Below these lie overlong forms.
  constexpr std::array<uint32_t, 3> kLowest = {0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= kLowest[length - 2] && code <= 0x10ffff && !surrogate ? length : 0;
}

// The length of the UTF-8 character that `text` starts with, or 0 if that is a control character.
size_t PlainLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  const size_t length = CharacterLength(text);
  const bool is_control =
      lead < 0x20 || lead == 0x7f ||
      (length == 2 && lead == 0xc2 && static_cast<unsigned char>(text[1]) < 0xa0);
  return is_control ? 0 : length;
}

// Whether a character breaks the line, or makes the text after it appear in another order. UTF-8
// sorts as its code points do.
bool ChangesLayout(std::string_view character) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 4> kRanges = {
      {{"\xd8\x9c", "\xd8\x9c"},          // U+061C
       {"\xe2\x80\x8e", "\xe2\x80\x8f"},  // U+200E and U+200F
       {"\xe2\x80\xa8", "\xe2\x80\xae"},  // U+2028 to U+202E  NOLINT(misc-misleading-bidirectional)
       {"\xe2\x81\xa6",
        "\xe2\x81\xa9"}}};  // U+2066 to U+2069  NOLINT(misc-misleading-bidirectional)
  return std::ranges::any_of(kRanges, [&](const auto& range) {
    return character >= range.first && character <= range.second;
  });
}

}  // namespace

std::string Lowercase(std::string_view text) {
  return absl::AsciiStrToLower({text.data(), text.size()});
}

std::string Suggest(std::string_view word, std::span<const std::string> known) {
  constexpr size_t kLongestCompared = 64;
  const std::string lower = Lowercase(word.substr(0, kLongestCompared));
  const std::string* nearest = nullptr;
  size_t least = std::max<size_t>(2, lower.size() / 3) + 1;
  for (const std::string& candidate : known) {
    const size_t distance = EditDistance(lower, candidate);
    if (distance < least) {
      least = distance;
      nearest = &candidate;
    }
  }
  if (nearest != nullptr) return fmt::format("did you mean {}?", *nearest);
  return fmt::format("use one of: {}", fmt::join(known, ", "));
}

bool MatchesGlob(const std::string& glob, const std::string& name) {
  return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

bool MatchesAny(std::span<const std::string> globs, const std::string& name) {
  return std::ranges::any_of(globs,
                             [&](const std::string& glob) { return MatchesGlob(glob, name); });
}

size_t Utf8Prefix(std::string_view text) {
  size_t at = 0;
  for (size_t length = 1; at < text.size() && length > 0; at += length)
    length = CharacterLength(text.substr(at));
  return at;
}

std::string RepairUtf8(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t good = Utf8Prefix(text);
    out += text.substr(0, good);
    if (good == text.size()) break;
    out += "\ufffd";
    text.remove_prefix(good + 1);
    while (!text.empty() && (text[0] & 0xc0) == 0x80) text.remove_prefix(1);
  }
  return out;
}

std::string PrintableLines(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t end = std::min(text.find_first_of("\n\t"), text.size());
    out += Printable(text.substr(0, end));
    out += text.substr(end, 1);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return out;
}

bool HasControlCharacter(std::string_view text) {
  while (!text.empty() && PlainLength(text) > 0) text.remove_prefix(PlainLength(text));
  return !text.empty();
}

std::string Printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t plain = PlainLength(text);
    const size_t length = ChangesLayout(text.substr(0, plain)) ? 0 : plain;
    if (length == 0) out += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    out += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out;
}

std::string Abridge(std::string_view text, size_t most_bytes) {
  if (text.size() <= most_bytes) return std::string(text);
  const auto inside_character = [&](size_t at) { return (text[at] & 0xc0) == 0x80; };
  size_t head = (most_bytes - 3) / 2;
  size_t tail = text.size() - head;
  while (head > 0 && inside_character(head)) --head;
  while (tail < text.size() && inside_character(tail)) ++tail;
  return fmt::format("{}...{}", text.substr(0, head), text.substr(tail));
}

std::string FormatBytes(double bytes) {
  if (bytes < 1024) return Count(std::llround(bytes), "byte");
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    bytes /= 1024;
    if (bytes < 1024) return fmt::format("{:.1f} {}", bytes, unit);
  }
  return fmt::format("{:.1f} TiB", bytes / 1024);
}

std::string FormatSeconds(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string Count(int64_t number, std::string_view noun) {
  return fmt::format("{} {}{}", number, noun, number == 1 ? "" : "s");
}

std::string ShellWord(const std::string& text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("+,-./:=@_").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return text;
  return "'" + absl::StrReplaceAll(text, {{"'", R"('\'')"}}) + "'";
}

}  // namespace halfstep
