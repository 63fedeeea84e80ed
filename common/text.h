// Text for people to read.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace halfstep {

inline constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

std::string Lowercase(std::string_view text);

// "did you mean X?" if one of `known` is close to `word`, or else a list of them all.
std::string Suggest(std::string_view word, std::span<const std::string> known);

// As the shell matches a name, but `*` crosses dots and slashes.
bool MatchesGlob(const std::string& glob, const std::string& name);
bool MatchesAny(std::span<const std::string> globs, const std::string& name);

// How many of its first bytes are whole UTF-8 characters.
size_t Utf8Prefix(std::string_view text);
inline bool IsUtf8(std::string_view text) { return Utf8Prefix(text) == text.size(); }

// Whether `text` has an ASCII or Latin-1 control character, or is not UTF-8.
bool HasControlCharacter(std::string_view text);

// `text` with the bytes of control characters and of broken UTF-8 written as \xNN, so that it is
// valid in a protobuf string and cannot steer a terminal or forge a log line. Unicode's line
// separators and its controls of the writing direction are escaped too.
std::string Printable(std::string_view text);
// Likewise, but newlines and tabs stay.
std::string PrintableLines(std::string_view text);
// `text` with U+FFFD for each run of bytes that is not UTF-8.
std::string RepairUtf8(std::string_view text);

// `text`, with "..." in place of its middle if it is longer than `most_bytes`.
std::string Abridge(std::string_view text, size_t most_bytes);

// "1.5 GiB"
std::string FormatBytes(double bytes);

// "42s", "3m05s", "2h10m"
std::string FormatSeconds(double seconds);

// "1 worker", "2 workers"
std::string Count(int64_t number, std::string_view noun);

// `text` as one word of a shell command, in quotes if it needs them.
std::string ShellWord(const std::string& text);

}  // namespace halfstep
