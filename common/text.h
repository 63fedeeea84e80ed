// Text for people to read.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace halfstep {

// The byte order mark, in UTF-8.
inline constexpr std::string_view kByteOrderMark = "\ufeff";

// Returns `text` without the UTF-8 byte order mark that it may start with.
std::string_view WithoutByteOrderMark(std::string_view text);

// Returns whether `byte` is in the middle or at the end of a UTF-8 character.
constexpr bool IsContinuationByte(char byte) { return (byte & 0xc0) == 0x80; }

// Returns `text` with its ASCII letters in lower case.
std::string Lowercase(std::string_view text);

// Returns "did you mean X?" if one of `known` is close to `word`, or else a list of all of `known`.
std::string Suggest(std::string_view word, std::span<const std::string> known);

// Returns whether `name` matches `glob` as in the shell, except that `*` crosses dots and slashes.
bool MatchesGlob(const std::string& glob, const std::string& name);
// Returns whether `name` matches at least one of `globs`.
bool MatchesAny(std::span<const std::string> globs, const std::string& name);

// Returns how many of the first bytes of `text` are whole UTF-8 characters.
size_t Utf8Prefix(std::string_view text);
// Returns whether all of `text` is valid UTF-8.
inline bool IsUtf8(std::string_view text) { return Utf8Prefix(text) == text.size(); }

// Returns whether `text` has an ASCII or Latin-1 control character, or is not UTF-8.
bool HasControlCharacter(std::string_view text);

// Returns `text` with the bytes of control characters and of broken UTF-8 written as \xNN, so that
// the result is valid in a protobuf string and cannot steer a terminal or forge a log line.
// Unicode's line separators and its controls of the writing direction are escaped too.
std::string Printable(std::string_view text);
// Escapes `text` as Printable does, but keeps newlines and tabs.
std::string PrintableLines(std::string_view text);
// Returns `text` with U+FFFD for each run of bytes that is not UTF-8.
std::string RepairUtf8(std::string_view text);

// Returns `text`, with "..." in place of its middle if it is longer than `max_bytes`.
std::string Abridge(std::string_view text, size_t max_bytes);

// Formats `bytes` as in "1.5 GiB".
std::string FormatBytes(double bytes);

// Formats `seconds` as in "42s", "3m05s" or "2h10m".
std::string FormatSeconds(double seconds);

// Formats `number` with the singular or plural of `noun`, as in "1 worker" or "2 workers".
std::string Count(int64_t number, std::string_view noun);

// Returns `text` as one word of a shell command, in quotes if it needs them.
std::string ShellWord(const std::string& text);

}  // namespace halfstep
