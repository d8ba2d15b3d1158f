#pragma once

#include <ggml.h>

#include <map>
#include <string>
#include <vector>

#include "harness/capture/lockstep_dump.h"

namespace lockstep {

// Picks Lockstep's sites out of llama.cpp's graph. Nodes are known by the weights that they read,
// because their own names differ from one architecture and version to the next.
class NodeRecorder {
 public:
  NodeRecorder(const std::string& folder, bool keeps_scores);

  // For llama_context_params::cb_eval.
  static bool callback(ggml_tensor* node, bool asks, void* recorder);

  void set_heads(size_t heads, size_t kv_heads);
  void start_step(const std::vector<int32_t>& tokens);
  // Throws if any site could not be written.
  void finish_step(const float* logits, size_t vocab);

 private:
  using Values = std::vector<float>;

  bool is_wanted(const ggml_tensor& node) const;
  void take(const ggml_tensor& node);
  void take_weighted(const ggml_tensor& node, const std::string& weight);
  void take_softmax(const ggml_tensor& node);
  void split(const Values& fused, const std::vector<std::pair<const char*, size_t>>& parts);
  void flush();

  lockstep_dump dump_{};
  bool keeps_scores_;
  bool failed_ = false;
  size_t heads_ = 0;
  size_t kv_heads_ = 0;
  size_t rows_ = 0;
  size_t length_ = 0;  // of the sequence, with this step
  int layer_ = -1;
  std::map<std::string, Values> sites_;  // of this layer; a later node may replace one
};

}  // namespace lockstep
