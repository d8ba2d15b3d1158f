#include "reference/import/ggml/stated_settings.hpp"

#include <bit>
#include <set>

namespace lockstep::reference::ggml {
namespace {

// A setting of an op, and the keys that may state it. Layers of different kinds take different
// keys.
struct Stated {
  std::string_view op;
  size_t slot;
  std::vector<std::string_view> keys;
  // What a file without the first key means. llama.cpp also gives it to some layers by itself.
  float usual = 0;
};

const std::vector<Stated>& stated_table() {
  static const std::vector<Stated> table = {
      {"ROPE", 5, {"rope.freq_base", "rope.freq_base_swa"}, 10'000},
      {"RMS_NORM", 0, {"attention.layer_norm_rms_epsilon"}},
      {"NORM", 0, {"attention.layer_norm_epsilon"}},
      {"FLASH_ATTN_EXT", 2, {"attn_logit_softcapping"}}};
  return table;
}

}  // namespace

void restore_stated_settings(std::vector<Entry>& entries,
                             const std::function<std::optional<float>(std::string_view)>& stated) {
  for (const auto& [op, slot, keys, usual] : stated_table()) {
    std::vector<float> unused;
    std::set<double> unstated;
    for (const Entry& entry : entries) {
      if (entry.op == op && slot < entry.settings.size()) unstated.insert(entry.real(slot));
    }
    const std::set<double> used = unstated;
    // llama.cpp's own saver states a soft cap for every architecture, even for those without one.
    if (op == "FLASH_ATTN_EXT") unstated.erase(0);
    for (const std::string_view key : keys) {
      const float value = stated(key).value_or(key == keys.front() ? usual : 0);
      if (!(value > 0)) continue;
      unstated.erase(value);
      if (!used.contains(value)) unused.push_back(value);
    }
    if (unstated.size() > 1) unstated.erase(usual);
    for (Entry& entry : entries) {
      if (!unused.empty() && entry.op == op && slot < entry.settings.size() &&
          unstated.contains(entry.real(slot)))
        entry.settings[slot] = std::bit_cast<int32_t>(unused.front());
    }
  }
}

}  // namespace lockstep::reference::ggml
