#pragma once

#include <chrono>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

struct PythonJob {
  std::string_view module;             // of the package, with a function `main`
  std::vector<std::string> arguments;  // the paths of the input and the output follow these
  std::string input;
  std::string_view result;    // in words, such as "graph"
  std::string_view packages;  // that it needs, as pip names them
  std::chrono::seconds limit;
};

// Runs it in a fresh Python, LOCKSTEP_PYTHON or else python3, and returns its output. If it fails,
// the first line of its output is the error.
std::string run_python(const PythonJob& job);

struct SourceFile {
  std::string_view path;
  std::string_view text;
};

// The program carries the Python that it runs, so that the two are always of one version.
std::span<const SourceFile> python_sources();

}  // namespace lockstep
