#pragma once

#include <memory>
#include <string>

#include "engine/observer.hpp"
#include "engine/ops.hpp"
#include "model/precision.hpp"

namespace lockstep::engine {

// cuBLAS chooses its kernels, and so its rounding, by alignments up to this one.
inline constexpr size_t memory_alignment = 256;
using Memory = std::unique_ptr<float, void (*)(void*)>;

// Bounds on the ops to come, so that a backend can allocate its scratch space once.
struct Workload {
  size_t rows = 0;
  size_t widest_row = 0;  // logits aside
  size_t slots = 0;
  size_t head_dim = 0;
};

struct BackendOptions {
  Precision precision = Precision::F32;
  size_t threads = 1;
  std::string isa = "auto";
  // Bytes that a CPU may spend on keeping weights in a quicker layout. It changes no result.
  size_t repacking_budget = size_t{1} << 30;
};

class Backend {
 public:
  virtual ~Backend() = default;

  // For reports: "avx512, 2 threads".
  virtual std::string device() const = 0;

  // Zeroed and aligned to memory_alignment.
  virtual Memory allocate(size_t floats) = 0;
  virtual void prepare(const Workload& workload) = 0;

  // `site` is the site that the op serves. A backend may keep a copy of a weight, which must
  // therefore stay in place and unchanged for as long as the backend runs ops.
  virtual void run(Site site, const Op& op) = 0;

  // The values in host memory, valid until the next call.
  virtual std::span<const float> read(Rows rows) = 0;
  virtual void write(Rows rows, std::span<const float> values) = 0;

  // Hands the observer the values as they are now: at once, or in order by the end of `flush`.
  virtual void show(Site site, Rows rows, Observer& observer) {
    observer.observe(site, read(rows), rows.count);
  }
  virtual void flush(Observer& /*observer*/) {}
};

// Passes everything on. A class that changes ops on their way overrides `run`.
class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  std::string device() const override { return inner_->device(); }
  Memory allocate(size_t floats) override { return inner_->allocate(floats); }
  void prepare(const Workload& workload) override { inner_->prepare(workload); }
  void run(Site site, const Op& op) override { inner_->run(site, op); }
  std::span<const float> read(Rows rows) override { return inner_->read(rows); }
  void write(Rows rows, std::span<const float> values) override { inner_->write(rows, values); }
  void show(Site site, Rows rows, Observer& observer) override {
    inner_->show(site, rows, observer);
  }
  void flush(Observer& observer) override { inner_->flush(observer); }

 protected:
  Backend& inner() { return *inner_; }

 private:
  std::unique_ptr<Backend> inner_;
};

}  // namespace lockstep::engine
