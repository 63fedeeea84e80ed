#include "common/text.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>
#include <fnmatch.h>
#include <utf8proc.h>

#include <algorithm>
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

struct Utf8Character {
  int32_t code = -1;  // Negative if the bytes are not UTF-8.
  size_t bytes = 1;
};

Utf8Character DecodeFirst(std::string_view text) {
  int32_t code = -1;
  const utf8proc_ssize_t bytes =
      utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
  return bytes > 0 ? Utf8Character{code, static_cast<size_t>(bytes)} : Utf8Character{};
}

bool IsControlOrBroken(int32_t code) {
  return code < 0 || utf8proc_category(code) == UTF8PROC_CATEGORY_CC;
}

// Whether a character breaks the line, or makes the text after it appear in another order.
bool ChangesLayout(int32_t code) {
  return code == 0x061c || code == 0x200e || code == 0x200f || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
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

std::string_view WithoutByteOrderMark(std::string_view text) {
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

size_t Utf8Prefix(std::string_view text) {
  size_t at = 0;
  while (at < text.size()) {
    const Utf8Character next = DecodeFirst(text.substr(at));
    if (next.code < 0) break;
    at += next.bytes;
  }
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
    while (!text.empty() && IsContinuationByte(text[0])) text.remove_prefix(1);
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
  while (!text.empty()) {
    const Utf8Character next = DecodeFirst(text);
    if (IsControlOrBroken(next.code)) return true;
    text.remove_prefix(next.bytes);
  }
  return false;
}

std::string Printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const Utf8Character next = DecodeFirst(text);
    const std::string_view bytes = text.substr(0, next.bytes);
    if (IsControlOrBroken(next.code) || ChangesLayout(next.code)) {
      for (const unsigned char byte : bytes) out += fmt::format("\\x{:02x}", byte);
    } else {
      out += bytes;
    }
    text.remove_prefix(next.bytes);
  }
  return out;
}

std::string Abridge(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return std::string(text);
  size_t head = (max_bytes - 3) / 2;
  size_t tail = text.size() - head;
  while (head > 0 && IsContinuationByte(text[head])) --head;
  while (tail < text.size() && IsContinuationByte(text[tail])) ++tail;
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
