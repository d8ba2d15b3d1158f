#pragma once

#include <vector>

#include "engine/backend.hpp"
#include "engine/limits.hpp"

namespace lockstep::engine {

// Positions [begin, end) of a sequence have become cold.
struct Aging {
  size_t sequence = 0;
  size_t begin = 0;
  size_t end = 0;
};

// Over all sequences. In a cache that is not mixed, every token counts as hot.
struct LayerCacheStats {
  size_t hot_tokens = 0;
  size_t cold_tokens = 0;
  size_t bytes = 0;  // allocated now
  double quantizing_seconds = 0;
};

// The keys and values of every sequence and layer. A plain cache has one page for each, allocated
// at the start. A mixed one allocates a page for each group of tokens, and frees it when it turns
// cold.
class KvCache {
 public:
  enum Side { Keys, Values };

  KvCache(const ModelConfig& config, const SessionLimits& limits, Backend& backend);

  // When every sequence is full, and in a mixed cache no token is cold yet.
  static double most_bytes(const ModelConfig& config, const SessionLimits& limits);

  size_t length(size_t sequence) const { return sequences_[sequence].length; }
  std::span<const CachePage> pages(size_t sequence, int layer, Side side) const;

  // Makes room for one more token, and returns its position.
  size_t append(size_t sequence);
  void store(size_t sequence, int layer, Side side, size_t position, Rows rows);
  void truncate(size_t sequence, size_t length);

  // Quantises what is old enough, and adds it to `log`.
  void age(std::vector<Aging>& log);

  std::vector<LayerCacheStats> stats() const;

 private:
  struct Allocation {
    Memory memory;
    size_t bytes;
  };

  // One layer's keys or values.
  struct Track {
    std::vector<CachePage> pages;
    std::vector<Allocation> allocations;
  };

  // All its tracks are cut into pages at the same positions.
  struct Sequence {
    std::vector<Track> tracks;  // 2 * layer + side
    size_t length = 0;
    size_t cold_pages = 0;

    size_t end_of(size_t page_count) const {
      return page_count == 0 ? 0 : tracks[0].pages[page_count - 1].end();
    }
    size_t capacity() const { return end_of(tracks[0].pages.size()); }
    size_t cold_length() const { return end_of(cold_pages); }
  };

  std::pair<CachePage, Allocation> new_page(WeightType type, size_t first, size_t slots);
  void add_pages(Sequence& sequence, size_t slots);
  void poison_from(const CachePage& page, size_t position);
  void age_beyond(size_t window, size_t threshold, std::vector<Aging>& log);
  void quantize_oldest(Sequence& sequence);
  size_t bytes() const;

  Backend& backend_;
  CacheSpec spec_;
  size_t width_;
  bool poisons_;
  std::vector<Sequence> sequences_;
  std::vector<double> quantizing_seconds_;  // by layer
};

}  // namespace lockstep::engine
