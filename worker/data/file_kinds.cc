#include "worker/data/file_kinds.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <string>
#include <vector>

#include "common/json_text.h"
#include "common/text.h"
#include "common/text_reader.h"

namespace halfstep {
namespace {

using std::string_view_literals::operator""sv;

struct Signature {
  size_t offset;
  std::string_view bytes;
  const char* what;
};

constexpr const char* kExportIt = "an Arrow table; export it as JSON Lines, with Dataset.to_json";
constexpr std::array kSignatures = {
    Signature{257, "ustar\0"sv, "a tar archive; unpack it"},
    Signature{257, "ustar  \0"sv, "a tar archive; unpack it"},
    Signature{4, "1AY&SY"sv, "compressed with bzip2; unpack it, or use gzip"},
    Signature{0, "\x04\x22\x4d\x18"sv, "compressed with LZ4; unpack it, or use gzip"},
    Signature{0, "7z\xbc\xaf\x27\x1c"sv, "a 7z archive; unpack it"},
    Signature{0, "Rar!\x1a\x07"sv, "a RAR archive; unpack it"},
    Signature{0, "\x1f\x8b\x08"sv, "compressed with gzip twice; unpack it"},
    Signature{0, "ARROW1"sv, kExportIt},
    Signature{0, "\xff\xff\xff\xff"sv, kExportIt},
    Signature{0, "\x93NUMPY"sv, "a NumPy array; write its ids to a .bin with ndarray.tofile"},
    Signature{0, "MMIDIDX\0"sv, "the index of a Megatron data set; name its .bin alone"},
    Signature{0, "\x89HDF\r"sv, "an HDF5 file; export its text as JSON Lines"},
    Signature{0, "\x89HDF\n"sv, "an HDF5 file; export its text as JSON Lines"},
    Signature{0, "SQLite format 3\0"sv, "an SQLite database; export its text as JSON Lines"},
    Signature{0, "%PDF-"sv, "a PDF; extract its text"},
    Signature{0, "\xd0\xcf\x11\xe0\xa1\xb1"sv, "an Office document; save its text as UTF-8"}};

std::vector<std::string_view> Split(std::string_view text, char delimiter) {
  std::vector<std::string_view> parts;
  for (const auto& part : std::views::split(text, delimiter))
    parts.emplace_back(part.begin(), part.end());
  return parts;
}

std::vector<std::string_view> FirstLines(std::string_view head) {
  std::vector<std::string_view> lines;
  while (!head.empty() && lines.size() < 2) {
    const std::string_view line = head.substr(0, head.find('\n'));
    if (line.find_first_not_of(" \t") != std::string_view::npos) lines.push_back(line);
    head.remove_prefix(std::min(head.size(), line.size() + 1));
  }
  return lines;
}

// The options with which Python's `csv` reads a table that starts with `head`.
std::string DialectOf(std::string_view head, char usual_delimiter) {
  const std::string_view header = head.substr(0, head.find('\n'));
  char delimiter = usual_delimiter;
  for (const char other : {',', ';', '\t', '|'}) {
    if (std::ranges::count(header, other) > std::ranges::count(header, delimiter))
      delimiter = other;
  }
  if (delimiter != '\t') return fmt::format("delimiter='{}', strict=True", delimiter);
  // Spreadsheets quote a TSV's fields, but most data sets leave quotation marks as plain text.
  bool one_row_to_a_line = true;
  bool has_bare_quote = false;
  for (const std::string_view line : Split(head.substr(0, head.rfind('\n')), '\n')) {
    one_row_to_a_line &=
        line.empty() || std::ranges::count(line, '\t') == std::ranges::count(header, '\t');
    for (const std::string_view field : Split(line, '\t'))
      has_bare_quote |= field.starts_with('"') && !field.substr(1).ends_with('"');
  }
  return fmt::format("dialect='excel-tab', {}", one_row_to_a_line && has_bare_quote
                                                    ? "quoting=csv.QUOTE_NONE"
                                                    : "strict=True");
}

Status RefuseTable(const Path& path, std::string_view head, bool has_tabs) {
  HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  HS_ASSIGN_OR_RETURN(const std::string start, file.Head(2));
  return Invalid(
      "{} is a {} table; convert it to {}.jsonl with `python3 -c \"import csv, gzip, json, sys; "
      "csv.field_size_limit(1 << 24); rows = list(csv.DictReader({}(sys.argv[1], 'rt', newline='', "
      "encoding='{}'), {})); out = open(sys.argv[1] + '.jsonl', 'x'); [print(json.dumps(row), "
      "file=out) for row in rows]; out.close()\" {}`, or set data.format to text to learn it as it "
      "stands",
      path.string(), has_tabs ? "TSV" : "CSV", path.filename().string(),
      start == "\x1f\x8b" ? "gzip.open" : "open", IsUtf16(start) ? "utf-16" : "utf-8-sig",
      DialectOf(head, has_tabs ? '\t' : ','), ShellWord(path));
}

bool HasZeroBytes(std::string_view head) {
  return head.substr(0, 4096).find('\0') != std::string_view::npos;
}

Status CheckIsPlainText(const Path& path, std::string_view head) {
  const auto refuse = [&](const char* what) {
    return Invalid("{} {}, or set data.format to text to learn it as it stands", path.string(),
                   what);
  };
  if (HasZeroBytes(head))
    return refuse(
        "has zero bytes, so it is not text, or is UTF-16 with no byte order mark; save it as "
        "UTF-8, set data.format to tokens if it holds ids");
  const std::vector<std::string_view> lines = FirstLines(head);
  // A long line may go on past the head.
  const auto is_object = [&](std::string_view line) {
    return ParseJsonObject(line).ok() || (line.end() == head.end() && line.starts_with("{\""));
  };
  std::string start(head.substr(0, 64));
  std::erase_if(start,
                [](char letter) { return std::isspace(static_cast<unsigned char>(letter)); });
  if (start.starts_with("[{\""))
    return refuse("holds a JSON list; convert it to a .jsonl file with `jq -c '.[]'`");
  if (!lines.empty() && std::ranges::all_of(lines, is_object))
    return refuse("holds JSON Lines; set data.format to jsonl");
  return OkStatus();
}

}  // namespace

Status CheckFileKind(const Path& path, ReadAs reading) {
  std::string head;
  if (reading == ReadAs::kTokens) {
    HS_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
    HS_ASSIGN_OR_RETURN(head, file.Head(512));
    if (head.starts_with("\x1f\x8b")) return OkStatus();  // OpenTokenFile has its own word for it.
  } else {
    HS_ASSIGN_OR_RETURN(TextReader reader, TextReader::Open(path));
    HS_RETURN_IF_ERROR(reader.Read(head).status());
  }
  for (const auto& [offset, bytes, what] : kSignatures) {
    if (head.size() > offset && std::string_view(head).substr(offset).starts_with(bytes))
      return Invalid("{} is {}", path.string(), what);
  }
  if (reading == ReadAs::kTokens) return OkStatus();
  const std::string name = Lowercase(path.filename().string());
  for (const bool has_tabs : {false, true}) {
    const std::string extension = has_tabs ? ".tsv" : ".csv";
    if ((name.ends_with(extension) || name.ends_with(extension + ".gz")) && !head.starts_with('{'))
      return RefuseTable(path, head, has_tabs);
  }
  if (reading == ReadAs::kPlainText) return CheckIsPlainText(path, head);
  if (!HasZeroBytes(head)) return OkStatus();
  return Invalid(
      "{} has zero bytes, so it is not text, or is UTF-16 with no byte order mark; save it as "
      "UTF-8",
      path.string());
}

}  // namespace halfstep
