#include "worker/engine/generate/translation_score.h"

#include <algorithm>

#include "common/spec/protocol.h"
#include "worker/engine/generate/bleu.h"

namespace halfstep {
namespace {

using WordAndTokenCounts = std::array<NgramCounts, 2>;

// Runs a collective on `bytes`, which hold 64-bit integers, by way of the device.
template <typename Collective>
Status Exchange(Device& device, Communicator& communicator, std::span<std::byte> bytes,
                const Collective& collective) {
  const Array array = device.Allocate(DType::kI64, 1, std::ssize(bytes) / 8);
  HS_RETURN_IF_ERROR(device.status());
  device.Upload(bytes, array);
  collective(array);
  communicator.Join();
  HS_RETURN_IF_ERROR(device.Download(array, bytes));
  return communicator.status();
}

// Each rank's text, by rank.
StatusOr<std::vector<std::string>> GatherTexts(Device& device, Communicator& communicator,
                                               const std::string& own) {
  std::vector<int64_t> sizes(communicator.size());
  sizes[communicator.rank()] = std::ssize(own);
  HS_RETURN_IF_ERROR(Exchange(device, communicator, std::as_writable_bytes(std::span(sizes)),
                              [&](const Tensor& all) { communicator.AllReduce(all); }));
  std::vector<std::string> texts(sizes.size(), own);
  for (int rank = 0; rank < communicator.size(); ++rank) {
    texts[rank].resize(RoundUp(sizes[rank] + 1, 8));
    HS_RETURN_IF_ERROR(Exchange(device, communicator,
                                std::as_writable_bytes(std::span(texts[rank])),
                                [&](const Tensor& one) { communicator.Broadcast(one, rank); }));
    texts[rank].resize(sizes[rank]);
  }
  return texts;
}

std::vector<std::string> AsWords(const text::Tokenizer& tokenizer, std::span<const int32_t> ids) {
  std::vector<std::string> words;
  for (const int32_t id : ids) {
    if (!tokenizer.IsSpecial(id)) words.push_back(std::to_string(id));
  }
  return words;
}

// Appends a line for each of `batch`.
Status ScoreBatch(Decoder& decoder, const BeamOptions& options, const text::Codec& codec,
                  const Examples& pairs, std::span<const int64_t> batch, WordAndTokenCounts& counts,
                  std::string& lines) {
  std::vector<Ids> sources(batch.size());
  std::vector<Ids> references(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    Ids tokens;
    HS_RETURN_IF_ERROR(pairs.Read(batch[i], tokens));
    for (const int32_t token : tokens)
      (IsContext(token) ? sources[i] : references[i]).push_back(IdIn(token));
    references[i].pop_back();
  }
  StatusOr<std::vector<Ids>> translations = SearchBeams(decoder, sources, options);
  // The loss says so too, and a job is warned of that.
  if (absl::IsAborted(translations.status())) translations = std::vector<Ids>(batch.size());
  HS_RETURN_IF_ERROR(translations.status());
  for (size_t i = 0; i < batch.size(); ++i) {
    const std::string line = AsOneLine(codec.tokenizer.Decode((*translations)[i]));
    HS_ASSIGN_OR_RETURN(const std::string reference, pairs.Reference(batch[i]));
    CountNgrams(SplitForBleu(line), SplitForBleu(reference), counts[0]);
    CountNgrams(AsWords(codec.tokenizer, (*translations)[i]),
                AsWords(codec.tokenizer, references[i]), counts[1]);
    lines += line + "\n";
  }
  return OkStatus();
}

}  // namespace

StatusOr<std::string> ScoreTranslations(Device& device, Decoder& decoder,
                                        const BeamOptions& options, const text::Codec& codec,
                                        const Examples& pairs, Communicator& communicator,
                                        worker::v1::Scores& scores) {
  std::vector<int64_t> lengths(pairs.size());
  for (int64_t i = 0; i < pairs.size(); ++i)
    lengths[i] = pairs.SizeOf(i).tokens - pairs.SizeOf(i).predicted;
  const std::vector<std::vector<int64_t>> batches =
      BatchByLength(lengths, decoder.model(), options);
  std::string own;
  WordAndTokenCounts counts;
  for (size_t batch = communicator.rank(); batch < batches.size(); batch += communicator.size())
    HS_RETURN_IF_ERROR(ScoreBatch(decoder, options, codec, pairs, batches[batch], counts, own));
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(counts));
  HS_RETURN_IF_ERROR(Exchange(device, communicator, bytes,
                              [&](const Tensor& all) { communicator.AllReduce(all); }));
  if (communicator.rank() == 0) {
    AddToSum(scores, "bleu", Bleu(counts[0]), /*weighted=*/false);
    AddToSum(scores, "subword_bleu", Bleu(counts[1]), /*weighted=*/false);
  }

  HS_ASSIGN_OR_RETURN(const std::vector<std::string> texts, GatherTexts(device, communicator, own));
  std::vector<std::string_view> rests(texts.begin(), texts.end());
  std::vector<std::string_view> lines(pairs.size());
  for (size_t batch = 0; batch < batches.size(); ++batch) {
    std::string_view& rest = rests[batch % rests.size()];
    for (const int64_t pair : batches[batch]) {
      lines[pair] = rest.substr(0, rest.find('\n') + 1);
      rest.remove_prefix(lines[pair].size());
    }
  }
  std::string all;
  for (const std::string_view line : lines) all += line;
  return all;
}

}  // namespace halfstep
