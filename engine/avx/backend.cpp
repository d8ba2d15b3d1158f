#include "engine/avx/backend.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "engine/arena.hpp"
#include "engine/avx/cache_rows.hpp"
#include "engine/avx/kernels.hpp"
#include "engine/model/error.hpp"

namespace lockstep::avx {
namespace {

using engine::Rows;

// With fewer rows, decoding the weights once more for each row costs less than packing.
constexpr size_t fewest_packed_rows = 4;

class CpuBackend final : public engine::Backend {
 public:
  explicit CpuBackend(const engine::BackendOptions& options)
      : kernels_(choose_kernels(options.isa)),
        threads_(options.threads),
        precision_(options.precision) {}

  std::string device() const override {
    return fmt::format("{}, {} thread{}", kernels_.name, threads_, threads_ == 1 ? "" : "s");
  }

  engine::Memory allocate(size_t floats) override {
    const size_t alignment = engine::memory_alignment;
    void* memory = std::aligned_alloc(alignment, rounded_up(floats * sizeof(float), alignment));
    if (memory == nullptr) throw std::bad_alloc();
    std::fill_n(static_cast<float*>(memory), floats, 0.0F);
    return {static_cast<float*>(memory), std::free};
  }

  // Several sessions may share a backend, so the scratch space only grows.
  void prepare(const engine::Workload& workload) override {
    const size_t group = kernels_.packed_rows;
    const size_t rows = rounded_up(std::min(workload.rows, panel_rows), group);
    const size_t each =
        std::max({panel_scratch, workload.widest_row, workload.slots, scratch_.width});
    arena_.plan(packed_, std::max(rows, packed_.count),
                std::max(workload.widest_row, packed_.width));
    arena_.plan(blocked_, precision_ == Precision::Q8 ? packed_.count : 0, packed_.width);
    arena_.plan(scratch_, threads_, rounded_up(each, engine::memory_alignment));
    const size_t decoded = std::max(workload.slots * workload.encoded_cache_width, decoded_.width);
    arena_.plan(decoded_, 2, rounded_up(decoded, engine::memory_alignment));
    arena_.commit(*this);
  }

  void run(Site /*site*/, const engine::Op& op) override {
    std::visit([this](const auto& one) { this->compute(one); }, op);
  }

  std::span<const float> read(Rows rows) override { return {rows.data, rows.size()}; }
  void write(Rows rows, std::span<const float> values) override {
    std::ranges::copy(values, rows.data);
  }

 private:
  // Calls task(index, scratch) for every index. Each output belongs to one index, so results do not
  // depend on the number of threads.
  template <typename Task>
  void for_each(size_t count, const Task& task) {
    std::atomic<size_t> next = 0;
    const auto work = [&](size_t thread) {
      for (size_t index = next++; index < count; index = next++) task(index, scratch_.row(thread));
    };
    // OpenMP allocates whenever the size of its team changes, and for a team of one.
    if (threads_ == 1 || count == 1) return work(0);
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
    for (size_t thread = 0; thread < threads_; ++thread) work(thread);
  }

  void round(Rows rows) {
    if (precision_ == Precision::F32 || precision_ == Precision::Q8 || rows.count == 0) return;
    for_each(rows.count, [&](size_t row, float* /*scratch*/) {
      for (float& value : std::span(rows.row(row), rows.width)) value = round_to(precision_, value);
    });
  }

  void compute(const engine::Embed& op) {
    for_each(op.out.count, [&](size_t row, float* /*scratch*/) {
      kernels_.decode(op.table, static_cast<size_t>(op.tokens[row]), op.out.row(row));
      for (float& value : std::span(op.out.row(row), op.out.width)) value *= op.scale;
    });
    round(op.out);
  }

  void compute(const engine::RmsNorm& op) {
    for_each(op.out.count, [&](size_t row, float* gain) {
      kernels_.decode(op.gain, 0, gain);
      for (float& value : std::span(gain, op.gain.cols)) value += op.gain_offset;
      for (size_t at = 0; at < op.in.width; at += op.gain.cols) {
        kernels_.rms_norm(op.in.row(row) + at, gain, op.eps, op.gain.cols, op.out.row(row) + at);
      }
    });
    round(op.out);
  }

  void compute(const engine::Linear& op) {
    for (size_t first = 0; first < op.in.count; first += panel_rows) {
      const size_t rows = std::min(panel_rows, op.in.count - first);
      engine::Linear part = op;
      part.in = op.in.slice(first, rows);
      if (precision_ == Precision::Q8) part.in = in_8_bit_blocks(part.in);
      part.out = op.out.slice(first, rows);
      multiply(part);
    }
    if (!op.bias.empty() || op.cap != 0) {
      for_each(op.out.count,
               [&](size_t row, float* scratch) { kernels_.bias_and_cap(op, row, scratch); });
    }
    round(op.out);
  }

  // Columns past the last whole block stay as they are.
  Rows in_8_bit_blocks(Rows in) {
    const Rows out{blocked_.data, in.count, in.width};
    const size_t whole = in.width - in.width % info(WeightType::Q8_0).block_values;
    for_each(in.count, [&](size_t row, float* scratch) {
      auto* blocks = reinterpret_cast<std::byte*>(scratch);
      encode_cache_row(WeightType::Q8_0, {in.row(row), whole}, blocks);
      kernels_.decode({WeightType::Q8_0, 1, whole, blocks}, 0, out.row(row));
      std::copy(in.row(row) + whole, in.row(row + 1), out.row(row) + whole);
    });
    return out;
  }

  void multiply(const engine::Linear& op) {
    const size_t panels = parts_of(op.weight.rows, panel_outputs);
    if (op.in.count < fewest_packed_rows) {
      return for_each(panels, [&](size_t panel, float* /*scratch*/) {
        const size_t first = panel * panel_outputs;
        kernels_.linear_direct(op, first, std::min(first + panel_outputs, op.weight.rows));
      });
    }
    const size_t group = kernels_.packed_rows;
    for_each(parts_of(op.in.count, group), [&](size_t index, float* /*scratch*/) {
      const size_t first = index * group;
      kernels_.pack(op.in.slice(first, std::min(group, op.in.count - first)),
                    packed_.data + first * op.in.width);
    });
    for_each(panels, [&](size_t panel, float* scratch) {
      kernels_.linear_panel(op, packed_.data, panel * panel_outputs, scratch);
    });
  }

  void compute(const engine::Rope& op) {
    for_each(op.out.count, [&](size_t row, float* scratch) { kernels_.rope(op, row, scratch); });
    round(op.out);
  }

  static void compute(const engine::Store& op) {
    for (size_t row = 0; row < op.in.count; ++row) {
      encode_cache_row(op.page.type, {op.in.row(row), op.in.width},
                       op.page.data + (op.slot + row) * op.stride);
    }
  }

  void compute(const engine::Convert& op) {
    const Weight from{op.from.type, op.from.slots, op.from.width, op.from.data};
    for_each(from.rows, [&](size_t slot, float* values) {
      kernels_.decode(from, slot, values);
      encode_cache_row(op.to.type, {values, from.cols}, op.to.slot(op.to.first + slot));
    });
  }

  static void compute(const engine::Poison& op) { std::fill_n(op.data, op.bytes, std::byte{0xFF}); }

  // An f32 cache is read in place. Any other is decoded once, for all the heads and rows.
  Rows in_f32(std::span<const engine::CachePage> pages, engine::KeyRange needed, float* scratch) {
    const engine::CachePage& front = pages.front();
    if (front.type == WeightType::F32)
      return {reinterpret_cast<float*>(front.data), front.slots, front.width};
    const Rows rows{scratch, needed.end, front.width};
    constexpr size_t part = 64;
    for_each(parts_of(needed.end - needed.begin, part), [&](size_t index, float* /*scratch*/) {
      const size_t begin = needed.begin + index * part;
      auto page = std::ranges::upper_bound(pages, begin, {}, &engine::CachePage::end);
      for (size_t position = begin; position < std::min(begin + part, needed.end); ++position) {
        if (position == page->end()) ++page;
        kernels_.decode({page->type, 1, page->width, page->slot(position)}, 0, rows.row(position));
      }
    });
    return rows;
  }

  void compute(const engine::Attention& op) {
    const engine::KeyRange needed{op.visible.front().begin, op.visible.back().end};
    const Rows keys = in_f32(op.keys, needed, decoded_.row(0));
    const Rows values = in_f32(op.values, needed, decoded_.row(1));
    // Head by head, so that a head's keys stay in cache from one row to the next.
    for_each(op.kv_head_of.size() * op.out.count, [&](size_t index, float* scratch) {
      kernels_.attention(op, keys, values, index % op.out.count, index / op.out.count, scratch);
    });
    for (const Rows rows : {op.scores, op.probs, op.out}) round(rows);
  }

  void compute(const engine::Add& op) {
    for_each(op.out.count, [&](size_t row, float* /*scratch*/) { kernels_.add(op, row); });
    round(op.out);
  }

  void compute(const engine::GatedActivation& op) {
    for_each(op.out.count,
             [&](size_t row, float* /*scratch*/) { kernels_.gated_activation(op, row); });
    round(op.out);
  }

  const Kernels& kernels_;
  size_t threads_;
  Precision precision_;
  engine::Arena arena_;
  Rows packed_;   // the input rows of a product, transposed in groups
  Rows blocked_;  // the same rows, rounded to 8 bits
  Rows decoded_;  // one layer's keys, then its values
  Rows scratch_;  // a row for each thread
};

}  // namespace

std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& options) {
  if (options.precision == Precision::F64 || options.precision == Precision::Tf32) {
    throw Error("the avx backend cannot compute in {}; use f32, f16, bf16 or q8",
                info(options.precision).name);
  }
  if (options.threads == 0) throw Error("the avx backend needs at least one thread");
  return std::make_unique<CpuBackend>(options);
}

}  // namespace lockstep::avx
