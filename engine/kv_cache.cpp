#include "engine/kv_cache.hpp"

#include <algorithm>
#include <chrono>

namespace lockstep::engine {

KvCache::KvCache(const ModelConfig& config, const SessionLimits& limits, Backend& backend)
    : backend_(backend),
      spec_(limits.cache),
      width_(config.kv_width()),
      poisons_(limits.poisons_cache),
      sequences_(limits.sequences),
      quantizing_seconds_(config.layers) {
  spec_.validate(config);
  for (Sequence& sequence : sequences_) {
    sequence.tracks.resize(2 * config.layers);
    if (!spec_.mixed) add_pages(sequence, limits.context);
  }
}

double KvCache::most_bytes(const ModelConfig& config, const SessionLimits& limits) {
  const size_t slots = limits.context + (limits.cache.mixed ? limits.cache.mixed->group : 0);
  const size_t tracks = 2 * config.layers * limits.sequences;
  return static_cast<double>(tracks) * static_cast<double>(slots) *
         static_cast<double>(bytes_for(limits.cache.type, config.kv_width()));
}

std::span<const CachePage> KvCache::pages(size_t sequence, int layer, Side side) const {
  return sequences_[sequence].tracks[2 * static_cast<size_t>(layer) + side].pages;
}

std::pair<CachePage, KvCache::Allocation> KvCache::new_page(WeightType type, size_t first,
                                                            size_t slots) {
  const size_t size = slots * bytes_for(type, width_);
  Memory memory = backend_.allocate((size + sizeof(float) - 1) / sizeof(float));
  const CachePage page{type, reinterpret_cast<std::byte*>(memory.get()), width_, first, slots};
  poison_from(page, first);
  return {page, Allocation{std::move(memory), size}};
}

void KvCache::add_pages(Sequence& sequence, size_t slots) {
  const size_t first = sequence.capacity();
  for (Track& track : sequence.tracks) {
    auto [page, allocation] = new_page(spec_.type, first, slots);
    track.pages.push_back(page);
    track.allocations.push_back(std::move(allocation));
  }
}

void KvCache::poison_from(const CachePage& page, size_t position) {
  if (!poisons_ || position >= page.end()) return;
  backend_.run({}, Poison{page.slot(position), (page.end() - position) * page.row_bytes()});
}

size_t KvCache::append(size_t sequence) {
  Sequence& own = sequences_[sequence];
  if (spec_.mixed && own.length == own.capacity()) add_pages(own, spec_.mixed->group);
  return own.length++;
}

void KvCache::store(size_t sequence, int layer, Side side, size_t position, Rows rows) {
  const Site site{side == Keys ? SiteKind::AttnScores : SiteKind::AttnContext, layer};
  for (const CachePage& page : pages(sequence, layer, side)) {
    const size_t begin = std::max(position, page.first);
    const size_t end = std::min(position + rows.count, page.end());
    if (begin >= end) continue;
    backend_.run(site, Store{rows.slice(begin - position, end - begin), page, begin - page.first,
                             page.row_bytes()});
  }
}

void KvCache::truncate(size_t sequence, size_t length) {
  Sequence& own = sequences_[sequence];
  own.length = length;
  for (Track& track : own.tracks) {
    while (spec_.mixed && !track.pages.empty() && track.pages.back().first >= length) {
      track.pages.pop_back();
      track.allocations.pop_back();
    }
    if (track.pages.empty()) continue;
    CachePage& last = track.pages.back();
    // New tokens are hot, so they start a new page after a cold one.
    if (track.pages.size() <= own.cold_pages) last.slots = length - last.first;
    poison_from(last, length);
  }
  own.cold_pages = std::min(own.cold_pages, own.tracks[0].pages.size());
}

void KvCache::quantize_oldest(Sequence& sequence) {
  for (size_t index = 0; index < sequence.tracks.size(); ++index) {
    const auto layer = static_cast<int>(index / 2);
    const WeightType type = index % 2 == Keys ? spec_.mixed->keys : spec_.mixed->values;
    if (!spec_.mixed->applies_to(layer) || type == spec_.type) continue;
    const auto start = std::chrono::steady_clock::now();
    Track& track = sequence.tracks[index];
    CachePage& hot = track.pages[sequence.cold_pages];
    auto [cold, allocation] = new_page(type, hot.first, hot.slots);
    backend_.run({SiteKind::AttnContext, layer}, Convert{hot, cold});
    hot = cold;
    track.allocations[sequence.cold_pages] = std::move(allocation);
    quantizing_seconds_[index / 2] +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }
  ++sequence.cold_pages;
}

void KvCache::age_beyond(size_t window, size_t threshold, std::vector<Aging>& log) {
  const size_t group = spec_.mixed->group;
  for (size_t index = 0; index < sequences_.size(); ++index) {
    Sequence& sequence = sequences_[index];
    while (sequence.length >= std::max(threshold, sequence.cold_length() + group + window)) {
      log.push_back({index, sequence.cold_length(), sequence.cold_length() + group});
      quantize_oldest(sequence);
    }
  }
}

void KvCache::age(std::vector<Aging>& log) {
  if (!spec_.mixed) return;
  size_t window = spec_.mixed->window;
  age_beyond(window, spec_.mixed->threshold, log);
  // The window is worked out afresh each time, so it grows back when memory is freed.
  while (spec_.mixed->budget > 0 && 5 * bytes() > 4 * spec_.mixed->budget) {
    window /= 2;
    age_beyond(window, 0, log);
    if (window == 0) break;
  }
}

size_t KvCache::bytes() const {
  size_t total = 0;
  for (const LayerCacheStats& layer : stats()) total += layer.bytes;
  return total;
}

std::vector<LayerCacheStats> KvCache::stats() const {
  std::vector<LayerCacheStats> layers(quantizing_seconds_.size());
  for (size_t index = 0; index < layers.size(); ++index) {
    LayerCacheStats& layer = layers[index];
    layer.quantizing_seconds = quantizing_seconds_[index];
    const bool ages = spec_.mixed && spec_.mixed->applies_to(static_cast<int>(index));
    for (const Sequence& sequence : sequences_) {
      const size_t cold = ages ? sequence.cold_length() : 0;
      layer.cold_tokens += cold;
      layer.hot_tokens += sequence.length - cold;
      for (const Side side : {Keys, Values}) {
        for (const Allocation& allocation : sequence.tracks[2 * index + side].allocations)
          layer.bytes += allocation.bytes;
      }
    }
  }
  return layers;
}

}  // namespace lockstep::engine
