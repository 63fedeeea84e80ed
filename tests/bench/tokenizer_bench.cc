// usage: tokenizer_bench TOKENIZER.json TEXT IDS
// Tokenises the file as one text on one thread, writes the ids as 32-bit integers, and prints the
// seconds.

#include <absl/time/clock.h>

#include "common/files.h"
#include "worker/tokenizer/tokenizer.h"

namespace halfstep {
namespace {

Status Measure(const Path& tokenizer_file, const Path& text_file, const Path& ids_file) {
  HS_ASSIGN_OR_RETURN(const std::string json, ReadFile(tokenizer_file, 1 << 30));
  HS_ASSIGN_OR_RETURN(const text::Tokenizer tokenizer, text::Tokenizer::Parse(json));
  HS_ASSIGN_OR_RETURN(const std::string text, ReadFile(text_file, 1 << 30));
  std::vector<int32_t> ids;
  const absl::Time start = absl::Now();
  HS_RETURN_IF_ERROR(text::Encoder(tokenizer).Encode(text, ids));
  fmt::print("{}\n", absl::ToDoubleSeconds(absl::Now() - start));
  HS_ASSIGN_OR_RETURN(File out, File::Create(ids_file));
  return out.Write(std::as_bytes(std::span(ids)));
}

}  // namespace
}  // namespace halfstep

int main(int argc, char** argv) {
  const absl::Status status = argc == 4 ? halfstep::Measure(argv[1], argv[2], argv[3])
                                        : halfstep::Invalid("it takes three files");
  if (!status.ok()) fmt::print(stderr, "{}\n", halfstep::Message(status));
  return status.ok() ? 0 : 1;
}
