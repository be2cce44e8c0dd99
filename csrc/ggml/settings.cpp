#include "settings.h"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>

namespace plug_in {
namespace {

using std::to_string;

constexpr int64_t kDenseTopK = 2048;

// As Pattern.uniform. It counts from the end of the file's own first run of Full layers, if the file shares.
std::string uniform(const std::string& own, int64_t freq) {
  const int64_t offset = own.find('S') == own.npos ? 2 : std::max<int64_t>(own.find('S'), 2);
  std::string letters;
  for (int64_t layer = 0; layer < int64_t(own.size()); ++layer)
    letters += std::max<int64_t>(layer - offset + 1, 0) % freq ? 'S' : 'F';
  return letters;
}

}  // namespace

void Settings::read_environment() {
  owns_process = true;
  const auto text_of = [](const char* name) {
    std::string text;
    for (const char* at = std::getenv(name); at && *at; ++at)
      if (!std::isspace((unsigned char)*at)) text += std::toupper((unsigned char)*at);
    return text;
  };
  const auto count_of = [&](const char* name) {
    const std::string text = text_of(name);
    char* end;
    const int64_t count = std::strtoll(text.c_str(), &end, 10);
    if (!text.empty() && (*end || count < 1 || count > INT32_MAX))
      refuse(name + std::string(" must be a positive integer"));
    return count;
  };
  pattern = text_of("INDEXCACHE_LLAMA_PATTERN");
  freq = count_of("INDEXCACHE_LLAMA_FREQ");
  top_k = count_of("INDEXCACHE_LLAMA_TOP_K");
  if (!pattern.empty() && (pattern[0] != 'F' || pattern.find_first_not_of("FS") != pattern.npos))
    refuse("INDEXCACHE_LLAMA_PATTERN must be letters F and S, starting with F");
  if (!pattern.empty() && freq) refuse("set INDEXCACHE_LLAMA_PATTERN or INDEXCACHE_LLAMA_FREQ, but not both");
}

void Settings::say(const std::string& line) {
  const std::lock_guard lock(mutex_);
  if (!is_silent && said_.insert(line).second) std::fprintf(stderr, "indexcache: %s\n", line.c_str());
}

Status Settings::refuse(const std::string& reason) {
  say("error: " + reason);
  if (owns_process) std::_Exit(1);
  return kFailed;
}

Settings::Choice Settings::choose(const Model& model) {
  Choice own = {};
  for (const Layer& layer : model.layers) own.letters += layer.has_indexer ? 'F' : 'S';
  if (model.is_mtp) return own;

  const bool is_second = first_ && first_ != model.signature;
  // Any dense model can take a frequency or a top-k, but a program's options were meant for its first.
  const bool is_dense_draft = model.is_dense && owns_process && is_second;
  Choice asked = {freq ? uniform(own.letters, freq) : pattern.empty() ? own.letters : pattern,
                  model.is_dense && !top_k ? kDenseTopK : top_k};
  if (const std::string fault = is_dense_draft ? "it is a dense one" : misfit(model, asked.letters); fault.empty()) {
    if (!first_) first_ = model.signature;
  } else if (is_second) {
    say("warning: a second model keeps its own pattern and k: " + fault);
    if (model.is_dense) return own;
    asked = own;
  } else {
    refuse(fault);
    return {};
  }
  announce(model, asked);
  return asked;
}

std::string Settings::misfit(const Model& model, const std::string& letters) const {
  if (letters.size() != model.layers.size())
    return "the pattern has length " + to_string(letters.size()) + ", but the model has " +
           to_string(model.layers.size()) + (model.is_dense ? " layers that see the whole context" : " indexer layers");
  if (model.is_dense) return {};
  for (size_t i = 0; i < letters.size(); ++i) {
    const Layer& layer = model.layers[i];
    if (letters[i] == 'F' && !layer.has_indexer)
      return "the pattern has F at position " + to_string(i) + ", but the file shares that layer's indices";
    if (top_k && layer.obstacle)
      return std::string("top-k cannot be changed in a layer that is not served: ") + layer.obstacle;
    if (const Tensor* blocks = layer.mask->src[masking::kBlocks]; blocks && top_k % blocks->ne[0])
      return "top-k must be a multiple of " + to_string(blocks->ne[0]) + ", since this model selects so many together";
  }
  return {};
}

void Settings::announce(const Model& model, const Choice& choice) {
  const char* obstacle = nullptr;
  size_t served = 0;
  for (const Layer& layer : model.layers) {
    if (layer.obstacle) obstacle = layer.obstacle;
    served += !layer.obstacle;
  }
  if (!served) return say(std::string("warning: nothing is served in this model: ") + obstacle);
  say("serving " + to_string(served) + " of " + to_string(model.layers.size()) +
      (model.is_dense ? " dense" : " sparse") + " layers on the CPU, pattern " + choice.letters +
      (choice.top_k ? ", k=" + to_string(choice.top_k) : ""));
  if (model.is_dense && freq > 1) say("warning: a uniform pattern loses most of a dense model's recall");
  if (obstacle) say(std::string("warning: each other layer stays with llama.cpp, and keeps its indexer: ") + obstacle);
}

void Settings::decline(const Model& model) {
  if (!model.has_cache || !model.has_weights || model.is_mtp) return;
  if (!first_) first_ = model.signature;
  const char* reason = "its attention is not on the CPU, or not in a known form";
  if (!model.has_flash_attention) reason = "flash attention is off; use -fa on, or flash_attn=True";
  if (model.obstacle) reason = model.obstacle;
  if (!model.has_indexer && !is_asked())
    reason = "it has no DSA indexer that llama.cpp runs; a dense model needs a pattern or a top-k";
  say(std::string("warning: nothing is served in this model: ") + reason);
}

}  // namespace plug_in
