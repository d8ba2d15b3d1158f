#include "cuda/backend.hpp"

#include <optional>

#include "base/error.hpp"
#include "cuda/kernels/blocks.hpp"
#include "cuda/runtime/cublas.hpp"
#include "cuda/site_queue.hpp"
#include "cuda/table_cache.hpp"
#include "cuda/weight_store.hpp"

namespace lockstep::cuda {
namespace {

using engine::Rows;

constexpr int ampere = 80;  // brought bf16, tf32, and the tensor cores that attention uses
constexpr int hopper = 90;  // brought kernels that start early

// In which cuBLAS is given a product's operands.
WeightType operand_type(Precision precision) {
  if (precision == Precision::F16) return WeightType::F16;
  return precision == Precision::Bf16 ? WeightType::BF16 : WeightType::F32;
}

Stored stored(const engine::CachePage& page) {
  return {page.type, page.data, page.slots, page.width, page.row_bytes()};
}

// Every site is held in f32, rounded to the precision, so recording one changes no kernel.
class CudaBackend final : public engine::Backend {
 public:
  explicit CudaBackend(const engine::BackendOptions& options)
      : launcher_{stream_.get(), options.precision, kernel_architecture() >= hopper},
        operand_type_(operand_type(options.precision)),
        weights_(launcher_, options.threads) {}

  std::string device() const override {
    return fmt::format("{}, sm_{}", cuda::device().name, cuda::device().architecture);
  }

  engine::Memory allocate(size_t floats) override {
    const size_t bytes = floats * sizeof(float);
    engine::Memory memory(static_cast<float*>(allocate_on_device(bytes)), free_on_device);
    fill(memory.get(), 0, bytes);
    return memory;
  }

  // Scratch space grows as ops need it.
  void prepare(const engine::Workload& /*workload*/) override {}

  void run(Site /*site*/, const engine::Op& op) override {
    std::visit([this](const auto& one) { this->compute(one); }, op);
  }

  std::span<const float> read(Rows rows) override {
    auto* values = read_back_.reserve<float>(rows.size());
    copy_and_wait(values, rows.data, rows.size() * sizeof(float), stream_.get());
    return {values, rows.size()};
  }

  void write(Rows rows, std::span<const float> values) override {
    copy_and_wait(rows.data, values.data(), values.size_bytes(), stream_.get());
  }

  void show(Site site, Rows rows, engine::Observer& observer) override {
    sites_.push(site, rows, observer);
  }
  void flush(engine::Observer& observer) override { sites_.drain(observer); }

 private:
  void fill(void* memory, int byte, size_t bytes) {
    if (bytes > 0) check(cudaMemsetAsync(memory, byte, bytes, stream_.get()), "filling memory");
  }

  void compute(const engine::Embed& op) {
    embed(launcher_, weights_.matrix(op.table), tables_.on_device(op.tokens), op.scale, op.out);
  }
  void compute(const engine::RmsNorm& op) { rms_norm(launcher_, op, weights_.floats(op.gain)); }
  void compute(const engine::Rope& op) {
    rope(launcher_, op, tables_.on_device(op.positions), tables_.on_device(op.frequencies));
  }
  void compute(const engine::Add& op) { add(launcher_, op); }
  void compute(const engine::GatedActivation& op) { gated_activation(launcher_, op); }
  void compute(const engine::Poison& op) { fill(op.data, 0xFF, op.bytes); }
  void compute(const engine::Convert& op) { encode(launcher_, stored(op.from), stored(op.to)); }

  void compute(const engine::Linear& op) {
    constexpr size_t most_direct_rows = 4;
    const Stored& weight = weights_.matrix(op.weight);
    const Finish finish{weights_.floats(op.bias), op.cap};
    if (op.in.count <= most_direct_rows)
      return multiply_directly(launcher_, op.in, weight, finish, op.out);

    multiply_with_cublas(op.in, weight, op.out);
    if (finish.bias != nullptr || finish.cap != 0 || operand_type_ != WeightType::F32)
      finish_product(launcher_, finish, op.out);
  }

  // Weights of another type are decoded afresh, a part at a time, so that they are held only once.
  void multiply_with_cublas(Rows in, const Stored& weight, Rows out) {
    if (!cublas_) cublas_.emplace(stream_.get(), launcher_.precision);
    Cublas::Operand x{in.data, in.count, in.width};
    if (operand_type_ != WeightType::F32) {
      auto* halves = narrowed_.reserve<uint16_t>(in.size());
      narrow(launcher_, in, halves);
      x.data = halves;
    }
    constexpr size_t most_decoded_bytes = scratch_bytes / 2;
    constexpr size_t tile_rows = 256;
    const size_t pitch = device_pitch(operand_type_, weight.cols);
    const size_t most_rows = weight.type == operand_type_
                                 ? weight.rows
                                 : rounded_up(most_decoded_bytes / pitch + 1, tile_rows);
    for (size_t first = 0; first < weight.rows; first += most_rows) {
      const Stored part = weight.slice(first, std::min(most_rows, weight.rows - first));
      Stored usable = part;
      if (weight.type != operand_type_) {
        usable = {operand_type_, decoded_.reserve(part.rows * pitch), part.rows, part.cols, pitch};
        decode(launcher_, part, usable);
      }
      cublas_->multiply(x, {usable.data, usable.rows, rounded_up(weight.cols, octet)}, weight.cols,
                        out.data + first, out.width);
    }
  }

  void compute(const engine::Store& op) {
    const Stored from{WeightType::F32, reinterpret_cast<std::byte*>(op.in.data), op.in.count,
                      op.in.width, op.in.width * sizeof(float)};
    Stored to = stored(op.page);
    const size_t at_once = op.rows_overlap() ? 1 : from.rows;
    to.pitch = op.stride;
    for (size_t row = 0; row < from.rows; row += at_once)
      encode(launcher_, from.slice(row, at_once), to.slice(op.slot + row, at_once));
  }

  Pages on_device(std::span<const engine::CachePage> pages) {
    pages_.clear();
    for (const engine::CachePage& page : pages)
      pages_.push_back({page.data, page.row_bytes(), page.first, static_cast<size_t>(page.type)});
    return {pages_.front(), pages_.size() > 1 ? tables_.on_device<Page>(pages_) : nullptr,
            pages_.size()};
  }

  void compute(const engine::Attention& op) {
    const AttentionPlan plan = plan_attention(op, launcher_.precision, limits_, heads_);
    const AttentionJob job{.queries = op.queries.data,
                           .out = op.out.data,
                           .rows = static_cast<unsigned>(op.out.count),
                           .heads = static_cast<unsigned>(heads_.size()),
                           .head_dim = static_cast<unsigned>(op.head_dim),
                           .keys = on_device(op.keys),
                           .values = on_device(op.values),
                           .heads_by_group = tables_.on_device<HeadPair>(heads_),
                           .visible = tables_.on_device(op.visible),
                           .scale = op.scale,
                           .cap = op.cap,
                           .plan = plan,
                           .partials = partials_.reserve<float>(plan.partial_floats)};
    (plan.uses_tensor_cores() ? attend_on_tensor_cores : attend)(launcher_, job);
    if (op.scores.count > 0) expose_attention(launcher_, job, op.scores, op.probs);
  }

  Stream stream_ = make_stream();
  Launcher launcher_;
  WeightType operand_type_;
  DeviceLimits limits_{cuda::device().multiprocessors, cuda::device().shared_bytes,
                       kernel_architecture() >= ampere};
  WeightStore weights_;
  TableCache tables_{stream_.get()};
  SiteQueue sites_{stream_.get()};
  std::optional<Cublas> cublas_;
  Buffer narrowed_;  // a product's inputs, in 16 bits
  Buffer decoded_;   // some of its weights, in the operands' type
  Buffer partials_;  // of attention that is split across keys
  Buffer read_back_{Buffer::Pinned};
  std::vector<HeadPair> heads_;
  std::vector<Page> pages_;
};

// Starts all that a run starts, so that `auto` does not choose a GPU that then fails.
std::string find_obstacle() {
  try {
    device();
    kernel_architecture();
    free_bytes();
    const Stream stream = make_stream();
    const Cublas cublas(stream.get(), Precision::F32);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

const std::string& why_unavailable() {
  static const std::string reason = find_obstacle();
  return reason;
}

bool sees_a_gpu() { return is_any_gpu_visible(); }

size_t free_memory() { return available() ? free_bytes() : 0; }

bool has_fast_f64() {
  constexpr int most_f32_per_f64 = 4;  // data-centre cards have 2, and others 32 or 64
  return available() && device().f32_per_f64 <= most_f32_per_f64;
}

std::string why_not_in(Precision precision) {
  if (device().architecture >= ampere || precision == Precision::F32 || precision == Precision::F16)
    return "";
  return fmt::format("the {} is sm_{}, and {} needs sm_{} or later; use f32 or f16", device().name,
                     device().architecture, info(precision).name, ampere);
}

std::unique_ptr<engine::Backend> make_backend(const engine::BackendOptions& options) {
  if (!computes_in(options.precision)) {
    throw Error("the cuda backend cannot compute in {}; use f32, tf32, f16 or bf16",
                info(options.precision).name);
  }
  if (!available())
    throw Error("the cuda backend is not available: {}; --backend avx runs on the CPU",
                why_unavailable());
  if (const std::string why = why_not_in(options.precision); !why.empty()) throw Error("{}", why);
  return std::make_unique<CudaBackend>(options);
}

}  // namespace lockstep::cuda
