#include "server.h"

#include "graph.h"

namespace plug_in {
namespace {

// Decides, a layer at a time, which of a slice's nodes the steps replace.
class Planner {
 public:
  Planner(Rewrite& rewrite, Steps& steps, Held& held, const Model& model, const Settings::Choice& choice)
      : rewrite_(rewrite), steps_(steps), held_(held), layers_(model.layers), choice_(choice) {}

  // Returns false if the slice has the attention of a layer that was to be served, but is not.
  bool plan() {
    bool is_complete = true;
    for (int64_t i = 0, source = 0; i < int64_t(layers_.size()); ++i) {
      const Layer& layer = layers_[i];
      const bool is_full = choice_.letters[i] == 'F', can_attend = !layer.obstacle && is_attention_ready(layer);
      if (is_full) source = i;
      if (layer.has_indexer && rewrite_.holds(layer.top_k)) {
        // The scores are never written, so a mask that reads them must be replaced too.
        const bool can_replace = !layer.obstacle && (can_attend || !layer.mask->src[masking::kScores]);
        if (is_full)
          held_ = can_replace && select(layer) ? Held{i, i - 1} : Held{};
        else if (can_replace && is_held(source, i))
          share(layer);
      }
      if (can_attend && is_held(source, i)) {
        attend(layer, is_full);
        held_.reached = i;
      } else if (!layer.obstacle && rewrite_.holds(layer.attention)) {
        is_complete = false;
      }
    }
    return is_complete;
  }

 private:
  bool is_held(int64_t source, int64_t layer) const {
    const auto fits = [&](int axis) { return layers_[source].scores->ne[axis] == layers_[layer].scores->ne[axis]; };
    if (held_.source != source || held_.reached >= layer || layers_[source].obstacle) return false;
    return fits(0) && fits(1) && fits(3);
  }

  // The steps share buffers, so one layer's must all run before the next layer's.
  bool is_next(const Tensor* node) const { return rewrite_.holds(node) && rewrite_.place(node) > last_place_; }

  bool is_attention_ready(const Layer& layer) {
    if (!is_next(layer.mask) || !is_next(layer.attention)) return false;
    const Tensor* const mask = layer.mask->src[masking::kMask];
    return (mask->op != kNoOp || sight(mask)) && (!layer.window_mask || sight(layer.window_mask));
  }

  // Null for a mask that does more than hide cells. All the layers have the same few masks.
  const std::vector<Sight>* sight(const Tensor* mask) {
    const auto [entry, is_new] = sights_.try_emplace(mask);
    if (is_new) entry->second = read_mask(mask);
    return entry->second.empty() ? nullptr : &entry->second;
  }

  bool select(const Layer& layer) {
    const auto* const streams = is_next(layer.scores) ? sight(layer.scores->src[indexer::kMask]) : nullptr;
    if (!streams) return false;
    const Tensor* const blocks = layer.mask->src[masking::kBlocks];
    const int64_t asked = choice_.top_k / (blocks ? blocks->ne[0] : 1);
    const int64_t k = asked ? std::min(asked, layer.scores->ne[0]) : layer.top_k->ne[0];
    rewrite_.replace(layer.scores, [this, &layer, streams, k](Team& team) { steps_.select(team, layer, *streams, k); });
    if (std::all_of(streams->begin(), streams->end(), [&](const Sight& sight) { return sight.width <= k; }))
      for (const int unread : {indexer::kQ, indexer::kKeys, indexer::kWeights})
        rewrite_.release(layer.scores->src[unread]);
    write_picks(layer);
    return true;
  }

  // The layer's indexer keys are still cached. They cost little, and a saved state then suits any pattern.
  void share(const Layer& layer) {
    if (!is_next(layer.top_k)) return;
    write_picks(layer);
    rewrite_.release(layer.scores);
  }

  void write_picks(const Layer& layer) {
    rewrite_.replace(layer.top_k, [this, &layer](Team& team) { steps_.write_picks(team, layer); });
  }

  void attend(const Layer& layer, bool is_full) {
    const auto* const window = layer.window_mask ? sight(layer.window_mask) : nullptr;
    rewrite_.replace(layer.mask, [this, &layer](Team& team) { steps_.list_cells(team, layer); });
    rewrite_.replace(layer.attention, [this, &layer, window](Team& team) { steps_.attend(team, layer, window); });
    rewrite_.release(layer.mask->src[masking::kPicks]);
    if (!is_full) rewrite_.release(layer.mask->src[masking::kScores]);
    if (window) {
      rewrite_.release(layer.attention->src[attention::kKeys]);
      rewrite_.release(layer.attention->src[attention::kValues]);
      rewrite_.skip(layer.attention->src[attention::kMask]);
    }
    last_place_ = rewrite_.place(layer.attention);
  }

  Rewrite& rewrite_;
  Steps& steps_;
  Held& held_;
  const std::vector<Layer>& layers_;
  const Settings::Choice& choice_;
  std::unordered_map<const Tensor*, std::vector<Sight>> sights_;
  int last_place_ = -1;
};

void plan_dense(Rewrite& rewrite, Steps& steps, const Model& model, const Settings::Choice& choice) {
  for (size_t i = 0; i < model.layers.size(); ++i) {
    if (!rewrite.holds(model.layers[i].attention)) continue;
    std::vector<int64_t> written;  // copied now, since its memory may be another's by then
    if (const Tensor* rows = model.written; rows && i == 0)
      written.assign((const int64_t*)rows->data, (const int64_t*)rows->data + rows->ne[0]);
    rewrite.replace(model.layers[i].attention, [&, i, written](Team& team) {
      const Layer& layer = model.layers[i];
      if (i == 0) steps.order_cells(layer, model.layers.back(), written);
      if (choice.letters[i] == 'F') steps.select_pooled(team, layer, choice.top_k);
      steps.attend(team, layer, nullptr);
      if (i + 1 == model.layers.size()) steps.remember_cells();
    });
  }
}

}  // namespace

Status Server::compute(ComputeGraph& graph, const std::function<Status()>& stock) {
  const auto matters = [](const Tensor* node) { return is(node, "FLASH_ATTN_EXT") || is(node, "TOP_K"); };
  // A model on a GPU still gives the CPU a slice, if only to look up its tokens, so that there is a chance to warn.
  if (settings_.is_removed || (has_seen_model_ && std::none_of(graph.nodes, graph.nodes + graph.n_nodes, matters)))
    return stock();
  const Model model = survey(graph, settings_.is_asked());
  if (model.layers.empty()) {
    settings_.decline(model);
    has_seen_model_ |= model.has_weights;
    return stock();
  }
  const Settings::Choice choice = settings_.choose(model);
  if (choice.letters.empty()) return kFailed;
  has_seen_model_ = true;
  if (model.is_dense && !choice.top_k) return stock();

  Rewrite rewrite(graph);
  Planner planner(rewrite, steps_, held_, model, choice);
  if (model.is_dense) {
    plan_dense(rewrite, steps_, model, choice);
  } else if (!planner.plan()) {
    const std::string reason = "a layer's nodes are split between calls or devices, or its mask is not plain";
    if (choice.top_k) return settings_.refuse("top-k cannot be changed: " + reason);
    settings_.say("warning: some attention stays with llama.cpp: " + reason);
  }
  const Status status = rewrite.apply(stock);
  const std::string fault = steps_.take_fault();
  return fault.empty() ? status : settings_.refuse(fault);
}

}  // namespace plug_in
