#include "harness/capture/llama_cpp/recorder.hpp"

#include <stdexcept>

namespace lockstep {

Recorder::Recorder(const char* folder) {
  if (lockstep_dump_open(&dump_, folder) != 0) throw std::runtime_error("cannot write the dump");
}

void Recorder::start_step(std::span<const int32_t> tokens) {
  if (lockstep_dump_step(&dump_, tokens.data(), tokens.size()) != 0)
    throw std::runtime_error("cannot write the dump; its folder must be empty");
  rows_ = tokens.size();
  length_ += rows_;
}

void Recorder::write_integers(const char* name, std::span<const int32_t> values) {
  if (!values.empty() && lockstep_dump_i32(&dump_, -1, name, values.data(), values.size()) != 0)
    throw std::runtime_error("the dump is incomplete");
}

void Recorder::write(int layer, const std::string& name, std::span<const float> values) {
  if (lockstep_dump_f32(&dump_, layer, name.c_str(), values.data(), rows_, values.size() / rows_) !=
      0)
    throw std::runtime_error("the dump is incomplete");
}

}  // namespace lockstep
