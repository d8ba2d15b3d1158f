#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/capture/llama_cpp/recorder.hpp"

namespace lockstep {

// Picks the built-in families' sites out of llama.cpp's graph. Nodes are known by the weights that
// they read, because their own names differ from one architecture and version to the next.
class FamilyRecorder final : public Recorder {
 public:
  FamilyRecorder(const char* folder, size_t heads, size_t kv_heads, bool keeps_scores);

  bool wants(const ggml_tensor& node) override;
  void take(const ggml_tensor& node) override;
  void finish_step(std::span<const float> logits) override;

 private:
  using Values = std::vector<float>;

  void take_weighted(const ggml_tensor& node, const std::string& weight);
  void take_softmax(const ggml_tensor& node);
  void split(const Values& fused, const std::vector<std::pair<const char*, size_t>>& parts);
  void flush();

  size_t heads_;
  size_t kv_heads_;
  bool keeps_scores_;
  int layer_ = -1;
  std::map<std::string, Values> sites_;  // of this layer; a later node may replace one
};

}  // namespace lockstep
