#include "common/spec/yaml.h"

#include <nlohmann/json.hpp>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <map>
#include <optional>
#include <set>
#include <sstream>

#include "common/text.h"

namespace halfstep {
namespace {

using Kind = YamlNode::Kind;

constexpr int64_t kBudgetBytes = 16 << 20;
constexpr int kMaxDocuments = 8;  // All but one of them empty.

[[noreturn]] void Refuse(int line, const std::string& why) {
  YAML::Mark mark;
  mark.line = line - 1;
  throw YAML::ParserException(mark, why);
}

// Builds the tree from yaml-cpp's events, which lets it stop the parser the moment that a limit is
// passed. It reports by exception, as the parser does.
class Builder final : public YAML::EventHandler {
 public:
  YamlNode TakeRoot() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Add({.line = mark.line + 1}, anchor);
  }

  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    const bool quoted = tag == "!" || tag.ends_with(":str");
    Add({.kind = Kind::kScalar, .text = text, .quoted = quoted, .line = mark.line + 1}, anchor);
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end())
      Refuse(mark.line + 1, "an alias refers to the value that it is inside");
    ChargeAll(found->second, open_.size(), mark.line + 1);
    Add(found->second, YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    Open(Kind::kList, mark, anchor);
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    Open(Kind::kMap, mark, anchor);
  }
  void OnMapEnd() override { Close(); }

 private:
  struct Collection {
    YamlNode node;
    YAML::anchor_t anchor;
    std::optional<std::string> key;  // Of the value that comes next.
    std::set<std::string> keys;
    std::vector<YamlNode> merged;
  };

  void Charge(const YamlNode& node, size_t depth, int line) {
    if (depth > kMaxYamlDepth)
      Refuse(line, fmt::format("nesting is deeper than the limit of {} levels", kMaxYamlDepth));
    budget_ -= static_cast<int64_t>(sizeof(node) + node.text.size() + node.key.size());
    if (budget_ < 0) Refuse(line, "there are too many values once aliases are expanded");
  }

  void ChargeAll(const YamlNode& node, size_t depth, int line) {
    Charge(node, depth, line);
    for (const YamlNode& child : node.children) ChargeAll(child, depth + 1, line);
  }

  void Open(Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    open_.push_back({{.kind = kind, .line = mark.line + 1}, anchor});
    Charge(open_.back().node, open_.size(), mark.line + 1);
  }

  void Close() {
    Collection done = std::move(open_.back());
    open_.pop_back();
    for (YamlNode& source : done.merged) {
      if (source.kind != Kind::kMap) Refuse(source.line, "`<<` takes a mapping, or a list of them");
      for (YamlNode& entry : source.children) {
        if (done.keys.insert(Lowercase(entry.key)).second)
          done.node.children.push_back(std::move(entry));
      }
    }
    Add(std::move(done.node), done.anchor);
  }

  void Add(YamlNode node, YAML::anchor_t anchor) {
    Charge(node, 0, node.line);
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    if (open_.empty()) {
      if (node.kind == Kind::kNull) return;
      if (root_.kind != Kind::kNull)
        Refuse(node.line, "a second document starts here; a file holds one job");
      root_ = std::move(node);
    } else if (open_.back().node.kind == Kind::kList) {
      open_.back().node.children.push_back(std::move(node));
    } else {
      AddToMap(open_.back(), std::move(node));
    }
  }

  static void AddToMap(Collection& map, YamlNode node) {
    if (!map.key) {
      if (node.kind != Kind::kScalar) Refuse(node.line, "a key must be a word");
      if (!map.keys.insert(Lowercase(node.text)).second)
        Refuse(node.line, fmt::format("the key {} is repeated", node.text));
      map.key = node.text;
      return;
    }
    node.key = *std::exchange(map.key, std::nullopt);
    if (node.key != "<<") {
      map.node.children.push_back(std::move(node));
    } else {
      map.merged =
          node.kind == Kind::kList ? std::move(node.children) : std::vector{std::move(node)};
    }
  }

  YamlNode root_;
  std::vector<Collection> open_;
  std::map<YAML::anchor_t, YamlNode> anchors_;
  int64_t budget_ = kBudgetBytes;
};

// JSON spells a character beyond 16 bits as two escapes, which is the one part of JSON that
// yaml-cpp refuses.
std::string JoinSurrogates(std::string_view text) {
  constexpr size_t kPairBytes = 12;
  std::string joined;
  while (!text.empty()) {
    const std::string_view pair = text.substr(0, kPairBytes);
    nlohmann::json character;
    if (pair.size() == kPairBytes && Lowercase(pair.substr(0, 3)) == "\\ud" && pair[3] >= '8')
      character =
          nlohmann::json::parse(fmt::format("\"{}\"", pair), nullptr, /*allow_exceptions=*/false);
    const std::string_view taken =
        character.is_string() ? pair : text.substr(0, text[0] == '\\' ? 2 : 1);
    joined += character.is_string() ? character.get<std::string>() : std::string(taken);
    text.remove_prefix(taken.size());
  }
  return joined;
}

}  // namespace

StatusOr<YamlNode> ParseYaml(std::string_view text) {
  std::istringstream stream(JoinSurrogates(text));
  Builder builder;
  try {
    YAML::Parser parser(stream);
    // The bound matters: on a stray comma the parser yields empty documents for ever.
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents) {
      if (documents == kMaxDocuments)
        return Invalid("this is not YAML: a comma or a bracket is out of place");
    }
  } catch (const YAML::Exception& error) {
    const auto has = [&](std::string_view part) {
      return text.find(part) != std::string_view::npos;
    };
    const char* hint =
        text.starts_with("```")                 ? " (remove the Markdown fence, ```)"
        : has("\n\t") && !text.starts_with('{') ? " (YAML is indented with spaces, not tabs)"
        : has("\xc2\xa0") ? " (the file has no-break spaces, which YAML does not take for spaces)"
                          : "";
    return Invalid("line {}: {}{}", error.mark.line + 1, error.msg, hint);
  }
  return builder.TakeRoot();
}

}  // namespace halfstep
