#pragma once

#include <string>
#include <vector>

namespace lockstep::reports {

struct Speed {
  size_t tokens = 0;
  std::vector<double> runs;  // tokens per second; empty if it was not measured
};

// What `bench` measured.
struct Benchmark {
  std::string model;
  std::string backend;
  std::string device;
  std::string precision;
  std::string cache;
  size_t depth = 0;
  size_t weight_bytes = 0;  // that one step reads
  Speed prefill;
  Speed decode;
};

std::string render_text(const Benchmark& benchmark, bool colour);
std::string render_json(const Benchmark& benchmark);

}  // namespace lockstep::reports
