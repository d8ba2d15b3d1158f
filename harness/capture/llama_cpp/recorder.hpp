#pragma once

#include <ggml.h>

#include <cstdint>
#include <span>
#include <string>

#include "harness/capture/lockstep_dump.h"

namespace lockstep {

// Watches llama.cpp compute. This one takes only the tokens and the logits.
class Recorder {
 public:
  // Without a folder it writes nothing.
  explicit Recorder(const char* folder);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  virtual ~Recorder() { lockstep_dump_close(&dump_); }

  virtual void start_step(std::span<const int32_t> tokens);
  // Nothing, if there are none.
  void write_integers(const char* name, std::span<const int32_t> values);
  // Asked before each node is computed. To want one ends a fused kernel there.
  virtual bool wants(const ggml_tensor& /*node*/) { return false; }
  virtual void take(const ggml_tensor& /*node*/) {}
  virtual void finish_step(std::span<const float> logits) { write(-1, "logits", logits); }

 protected:
  void write(int layer, const std::string& name, std::span<const float> values);

  size_t rows() const { return rows_; }
  size_t length() const { return length_; }  // of the sequence, with this step

 private:
  lockstep_dump dump_{};
  size_t rows_ = 0;
  size_t length_ = 0;
};

}  // namespace lockstep
