#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "common/status.h"

namespace halfstep {

// Turns the bytes of a text, as people save it, into UTF-8 with LF. The text may be UTF-8, or
// UTF-16 with a byte order mark. Its lines may end in LF or CRLF, or in CR if its first block has
// no LF. Marks are dropped at the start of every line, which is where joining files leaves them.
// Bytes that are not valid UTF-8 pass through. Every error is kInvalidArgument.
class TextDecoder {
 public:
  // Errors call the text `name`.
  explicit TextDecoder(std::string name);

  // Decodes the next `block` and appends the result to `text`. `last` says that no block follows.
  Status Decode(std::string_view block, bool last, std::string& text);

  // Returns whether the text so far had CR line ends, or a mark other than as its first character.
  bool irregular() const { return marks_after_start_ || ends_lines_in_cr_; }

 private:
  Status ChooseEncoding(std::string_view head);
  // Moves whole characters from `raw_` to `utf8_`.
  Status ConvertToUtf8(bool last);
  void AppendWithoutMarks(std::string_view lines, std::string& text);

  std::string name_;
  bool started_ = false;
  std::unique_ptr<void, int (*)(void*)> from_utf16_;  // An iconv_t; null for UTF-8.
  bool ends_lines_in_cr_ = false;
  std::string raw_;
  std::string utf8_;  // Between blocks, the part of a CRLF or of a mark that a block ended in.
  bool at_line_start_ = true;
  bool marks_after_start_ = false;
};

// Returns all of `bytes` as TextDecoder decodes them. Errors call the text `name`.
StatusOr<std::string> DecodeText(std::string_view bytes, std::string name);

// Returns whether `head`, the start of a text, has a CR and no LF.
bool EndsLinesInCr(std::string_view head);
// Returns whether `head`, the start of a file, is a UTF-16 byte order mark.
bool IsUtf16(std::string_view head);
// Returns whether a file that starts with `head` is a Git LFS pointer.
bool IsLfsPointer(std::string_view head);
// Refuses the file `name` if `head`, its start, shows a Git LFS pointer, an archive or a table.
Status CheckIsText(std::string_view name, std::string_view head);

}  // namespace halfstep
