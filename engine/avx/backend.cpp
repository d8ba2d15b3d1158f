#include "engine/avx/backend.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "base/error.hpp"
#include "engine/arena.hpp"
#include "engine/avx/cache_rows.hpp"
#include "engine/avx/kernels.hpp"
#include "engine/avx/repacked_weights.hpp"
#include "engine/head_groups.hpp"

namespace lockstep::avx {
namespace {

using engine::Rows;

class CpuBackend final : public engine::Backend {
 public:
  explicit CpuBackend(const engine::BackendOptions& options)
      : kernels_(choose_kernels(options.isa)),
        threads_(options.threads),
        precision_(options.precision),
        repacked_(options.repacking_budget) {}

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
    // A repacked weight takes less than two bytes.
    const size_t one_panel =
        precision_ == Precision::Q8 ? kernels_.integer.panel_outputs * workload.widest_row / 2 : 0;
    const size_t each =
        std::max({panel_scratch, workload.widest_row, one_panel,
                  attention_scratch(workload.head_dim, workload.slots), scratch_.width});
    arena_.plan(packed_, std::max(rows, packed_.count),
                std::max(workload.widest_row, packed_.width));
    arena_.plan(blocked_, precision_ == Precision::Q8 ? packed_.count : 0, packed_.width);
    arena_.plan(scratch_, threads_, rounded_up(each, engine::memory_alignment));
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
  void for_each(size_t count, const Task& task, size_t at_once = 1) {
    std::atomic<size_t> next = 0;
    const auto work = [&](size_t thread) {
      for (size_t first = 0; (first = next.fetch_add(at_once)) < count;) {
        for (size_t index = first; index < std::min(first + at_once, count); ++index)
          task(index, scratch_.row(thread));
      }
    };
    // OpenMP allocates whenever the size of its team changes, and for a team of one.
    if (threads_ == 1 || count <= at_once) return work(0);
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
    for (size_t thread = 0; thread < threads_; ++thread) work(thread);
  }

  // A thread that takes many neighbouring panels reads memory in one stream.
  size_t long_run_of(size_t panels) const { return parts_of(panels, 2 * threads_); }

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
    const bool in_integers = precision_ == Precision::Q8 && kernels_.integer.multiply != nullptr &&
                             info(op.weight.type).block_values > 1;
    for (size_t first = 0; first < op.in.count; first += panel_rows) {
      const size_t rows = std::min(panel_rows, op.in.count - first);
      engine::Linear part = op;
      part.in = op.in.slice(first, rows);
      part.out = op.out.slice(first, rows);
      if (precision_ == Precision::Q8 && !in_integers) part.in = in_8_bit_blocks(part.in);
      in_integers ? multiply_integers(part) : multiply(part);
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

  void multiply_integers(const engine::Linear& op) {
    const IntegerKernels& kernels = kernels_.integer;
    const size_t row_blocks = op.in.width / integer_block;
    auto* blocks = reinterpret_cast<InputBlock*>(blocked_.data);
    const auto rows_from = [&](size_t first) {
      return std::min(integer_rows, op.in.count - first);
    };
    for_each(
        op.in.count,
        [&](size_t row, float* /*scratch*/) {
          const size_t first = row - row % integer_rows;
          kernels.quantize_row(op.in.row(row), op.in.width, op.weight.type,
                               blocks + first * row_blocks + row - first, rows_from(first));
        },
        8);

    const size_t panels = parts_of(op.weight.rows, kernels.panel_outputs);
    const size_t panel_bytes =
        kernels.panel_outputs * PanelLayout(op.weight.type).bytes_for(op.in.width);
    RepackedWeights::Place& kept = repacked_.place_of(op.weight, panels * panel_bytes);
    const size_t rows_at_once = kept.is_filled ? integer_rows : op.in.count;
    const size_t panels_at_once = op.in.count < fewest_packed_rows ? long_run_of(panels) : 1;
    for (size_t begin = 0; begin < op.in.count; begin += rows_at_once) {
      for_each(
          panels,
          [&](size_t index, float* scratch) {
            const size_t output = index * kernels.panel_outputs;
            std::byte* panel = kept.panels != nullptr ? kept.panels + index * panel_bytes
                                                      : reinterpret_cast<std::byte*>(scratch);
            if (!kept.is_filled) repack_panel(op.weight, output, kernels.panel_outputs, panel);
            for (size_t first = begin; first < std::min(begin + rows_at_once, op.in.count);
                 first += integer_rows) {
              kernels.multiply(op.weight.type, panel, blocks + first * row_blocks, op.in.width,
                               op.out.slice(first, rows_from(first)), output);
            }
          },
          panels_at_once);
    }
    kept.is_filled = kept.panels != nullptr;
  }

  void multiply(const engine::Linear& op) {
    const size_t panels = parts_of(op.weight.rows, panel_outputs);
    if (op.in.count < fewest_packed_rows) {
      const size_t outputs = long_run_of(panels) * panel_outputs;
      return for_each(parts_of(op.weight.rows, outputs), [&](size_t index, float* /*scratch*/) {
        kernels_.linear_direct(op, index * outputs,
                               std::min((index + 1) * outputs, op.weight.rows));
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

  void compute(const engine::Store& op) {
    const size_t at_once = op.rows_overlap() ? op.in.count : 1;
    for_each(
        op.in.count,
        [&](size_t row, float* /*scratch*/) {
          encode_cache_row(op.page.type, {op.in.row(row), op.in.width},
                           op.page.data + (op.slot + row) * op.stride);
        },
        at_once);
  }

  void compute(const engine::Convert& op) {
    const Weight from{op.from.type, op.from.slots, op.from.width, op.from.data};
    for_each(from.rows, [&](size_t slot, float* values) {
      kernels_.decode(from, slot, values);
      encode_cache_row(op.to.type, {values, from.cols}, op.to.slot(op.to.first + slot));
    });
  }

  static void compute(const engine::Poison& op) { std::fill_n(op.data, op.bytes, std::byte{0xFF}); }

  // Group by group, so that a KV head stays in cache from one tile to the next.
  void compute(const engine::Attention& op) {
    const size_t group_size = engine::group_heads(op.kv_head_of, heads_);
    const size_t count = group_size * op.out.count;
    const size_t tiles = parts_of(count, kernels_.packed_rows);
    for_each(heads_.size() / group_size * tiles, [&](size_t index, float* scratch) {
      const engine::HeadPair* group = &heads_[index / tiles * group_size];
      const size_t first = index % tiles * kernels_.packed_rows;
      std::array<Query, most_tile_queries> queries;
      const std::span tile(queries.data(), std::min(kernels_.packed_rows, count - first));
      for (size_t i = 0; i < tile.size(); ++i)
        tile[i] = {(first + i) / group_size, group[(first + i) % group_size].query};
      kernels_.attention(op, tile, scratch);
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
  RepackedWeights repacked_;
  std::vector<engine::HeadPair> heads_;
  engine::Arena arena_;
  Rows packed_;   // the input rows of a product, transposed in groups
  Rows blocked_;  // the same rows, rounded to 8 bits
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
