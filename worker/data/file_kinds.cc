#include "worker/data/file_kinds.h"

#include <algorithm>
#include <array>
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
  bool is_unsupported = false;  // The transformers engine reads it.
};

constexpr std::array kSignatures = {
    Signature{257, "ustar\0"sv, "a tar archive; unpack it"},
    Signature{257, "ustar  \0"sv, "a tar archive; unpack it"},
    Signature{4, "1AY&SY"sv, "compressed with bzip2", true},
    Signature{0, "\x04\x22\x4d\x18"sv, "compressed with LZ4", true},
    Signature{0, "7z\xbc\xaf\x27\x1c"sv, "a 7z archive; unpack it"},
    Signature{0, "Rar!\x1a\x07"sv, "a RAR archive; unpack it"},
    Signature{0, "\x1f\x8b\x08"sv, "compressed with gzip twice; unpack it"},
    Signature{0, "ARROW1"sv, "an Arrow table", true},
    Signature{0, "\xff\xff\xff\xff"sv, "an Arrow table", true},
    Signature{0, "\x93NUMPY"sv, "a NumPy array; write its ids to a .bin with ndarray.tofile"},
    Signature{0, "MMIDIDX\0"sv, "the index of a Megatron data set; name its .bin alone"},
    Signature{0, "\x89HDF\r"sv, "an HDF5 file; export its text as JSON Lines"},
    Signature{0, "\x89HDF\n"sv, "an HDF5 file; export its text as JSON Lines"},
    Signature{0, "SQLite format 3\0"sv, "an SQLite database; export its text as JSON Lines"},
    Signature{0, "%PDF-"sv, "a PDF; extract its text"},
    Signature{0, "\xd0\xcf\x11\xe0\xa1\xb1"sv, "an Office document; save its text as UTF-8"}};

std::vector<std::string_view> FirstLines(std::string_view head) {
  std::vector<std::string_view> lines;
  while (!head.empty() && lines.size() < 2) {
    const std::string_view line = head.substr(0, head.find('\n'));
    if (line.find_first_not_of(" \t") != std::string_view::npos) lines.push_back(line);
    head.remove_prefix(std::min(head.size(), line.size() + 1));
  }
  return lines;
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
    return refuse("holds a JSON list; give it a name that ends in .json");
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
  for (const auto& [offset, bytes, what, is_unsupported] : kSignatures) {
    if (head.size() <= offset || !std::string_view(head).substr(offset).starts_with(bytes))
      continue;
    const Status refusal = Invalid("{} is {}", path.string(), what);
    return is_unsupported ? AsUnsupported(refusal) : refusal;
  }
  if (reading == ReadAs::kTokens) return OkStatus();
  const std::string name = Lowercase(path.filename().string());
  for (const bool has_tabs : {false, true}) {
    const std::string extension = has_tabs ? ".tsv" : ".csv";
    if ((name.ends_with(extension) || name.ends_with(extension + ".gz")) && !head.starts_with('{'))
      return AsUnsupported(Invalid("{} is a {} table", path.string(), has_tabs ? "TSV" : "CSV"));
  }
  if (reading == ReadAs::kPlainText) return CheckIsPlainText(path, head);
  if (!HasZeroBytes(head)) return OkStatus();
  return Invalid(
      "{} has zero bytes, so it is not text, or is UTF-16 with no byte order mark; save it as "
      "UTF-8",
      path.string());
}

}  // namespace halfstep
