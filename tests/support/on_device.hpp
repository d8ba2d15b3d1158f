#pragma once

#include <gtest/gtest.h>

#include <deque>

#include "cuda/backend.hpp"

#define SKIP_WITHOUT_A_GPU() \
  if (!cuda::available()) GTEST_SKIP() << "needs a GPU: " << cuda::why_unavailable()

namespace lockstep::fixtures {

// Runs an op whose rows and pages are in host memory. Each gets an allocation of its exact size, so
// that compute-sanitizer sees any access outside it. The backend is new, as tests reuse addresses
// for other weights.
class OnDevice {
 public:
  static void run(engine::Op op, Precision precision = Precision::F32) {
    OnDevice device(precision);
    std::visit([&](auto& one) { device.move_fields(one); }, op);
    device.backend_->run({}, op);
    for (const auto& [host, copy] : device.copies_) {
      const auto values = device.backend_->read({copy.memory.get(), 1, parts_of(copy.bytes, 4)});
      std::memcpy(host, values.data(), copy.bytes);
    }
  }

 private:
  struct Copy {
    engine::Memory memory;
    size_t bytes;
  };

  explicit OnDevice(Precision precision) : backend_(cuda::make_backend({precision})) {}

  float* copy_of(void* host, size_t bytes) {
    if (bytes == 0) return nullptr;
    if (!copies_.contains(host)) {
      std::vector<float> values(parts_of(bytes, 4));
      std::memcpy(values.data(), host, bytes);
      copies_.emplace(host, Copy{backend_->allocate(values.size()), bytes});
      backend_->write({copies_.at(host).memory.get(), 1, values.size()}, values);
    }
    return copies_.at(host).memory.get();
  }

  void move(engine::Rows& rows) { rows.data = copy_of(rows.data, 4 * rows.size()); }
  void move(engine::CachePage& page) {
    page.data = reinterpret_cast<std::byte*>(copy_of(page.data, page.slots * page.row_bytes()));
  }
  void move(std::span<const engine::CachePage>& pages) {
    auto& moved = pages_.emplace_back(pages.begin(), pages.end());
    for (engine::CachePage& page : moved) move(page);
    pages = moved;
  }
  void move_all(auto&... fields) { (move(fields), ...); }

  void move_fields(auto& op) {
    if constexpr (requires { op.in; }) move(op.in);
    if constexpr (requires { op.out; }) move(op.out);
    if constexpr (requires { op.page; }) move(op.page);
    if constexpr (requires { op.from; }) move_all(op.from, op.to);
    if constexpr (requires { op.a; }) move_all(op.a, op.b);
    if constexpr (requires { op.gate; }) move_all(op.gate, op.up);
    if constexpr (requires { op.queries; })
      move_all(op.queries, op.keys, op.values, op.scores, op.probs);
  }

  std::unique_ptr<engine::Backend> backend_;
  std::map<void*, Copy> copies_;
  std::deque<std::vector<engine::CachePage>> pages_;
};

}  // namespace lockstep::fixtures
