#include "harness/capture/llama_cpp/steps.hpp"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <utility>

namespace lockstep {
namespace {

std::string text_of(const Arguments& arguments, const std::string& option) {
  std::ifstream file(arguments[option]);
  if (!file) throw std::runtime_error("cannot open the --" + option);
  const std::string text(std::istreambuf_iterator<char>(file), {});
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

std::vector<int32_t> input_of(const Arguments& arguments, const llama_vocab* vocab) {
  if (arguments.named.contains("prompt")) {
    const std::string& text = arguments["prompt"];
    std::vector<int32_t> tokens(text.size() + 8);
    const int32_t count =
        llama_tokenize(vocab, text.data(), static_cast<int32_t>(text.size()), tokens.data(),
                       static_cast<int32_t>(tokens.size()), true, true);
    if (count <= 0) throw std::runtime_error("the prompt gives no tokens");
    tokens.resize(static_cast<size_t>(count));
    return tokens;
  }
  if (!arguments.named.contains("tokens-file") || arguments.named.contains("tokens"))
    return numbers_in(arguments["tokens"], "--tokens");
  return numbers_in(text_of(arguments, "tokens-file"), "--tokens-file");
}

// The last size repeats.
size_t size_of_step(const Arguments& arguments, size_t index) {
  if (!arguments.has("steps")) return SIZE_MAX;
  const std::vector<int32_t> sizes = numbers_in(arguments["steps"], "--steps");
  if (std::ranges::min(sizes) == 0) throw std::runtime_error("a step needs at least one row");
  return static_cast<size_t>(sizes[std::min(index, sizes.size() - 1)]);
}

// As a server would: the prefix that all share is fed once, and then they go on side by side.
Steps steps_of_prompts(const Arguments& arguments) {
  std::vector<std::vector<int32_t>> prompts;
  std::istringstream lines(text_of(arguments, "prompts-file"));
  for (std::string line; std::getline(lines, line);) {
    if (line.find_first_not_of(" \t\r") != std::string::npos)
      prompts.push_back(numbers_in(line, "--prompts-file"));
  }
  if (prompts.empty()) throw std::runtime_error("the --prompts-file holds no ids");
  const std::vector<int32_t>& first = prompts.front();
  auto shared = first.end() - 1;  // each keeps a row of its own
  for (const auto& prompt : prompts)
    shared = std::mismatch(first.begin(), shared, prompt.begin(), prompt.end() - 1).first;
  auto done = static_cast<size_t>(shared - first.begin());

  Steps steps;
  Step next;
  if (done > 0) steps.push_back({{first.begin(), shared}});
  for (int32_t sequence = 1; done > 0 && sequence < std::ssize(prompts); ++sequence)
    next.forks.insert(next.forks.end(), {sequence, 0, static_cast<int32_t>(done)});
  for (size_t index = 0;; ++index) {
    const size_t end = done + std::min(size_of_step(arguments, index), SIZE_MAX - done);
    for (size_t sequence = 0; sequence < prompts.size(); ++sequence) {
      for (size_t at = done; at < std::min(end, prompts[sequence].size()); ++at) {
        next.tokens.push_back(prompts[sequence][at]);
        next.sequences.push_back(static_cast<int32_t>(sequence));
      }
    }
    if (next.tokens.empty()) return steps;
    steps.push_back(std::exchange(next, {}));
    done = end;
  }
}

void add_rewinds(const Arguments& arguments, Steps& steps) {
  if (!arguments.has("rewinds") || arguments["rewinds"].empty()) return;
  const std::vector<int32_t> numbers = numbers_in(arguments["rewinds"], "LOCKSTEP_REWINDS");
  for (size_t i = 0; i + 2 < numbers.size(); i += 3) {
    std::vector<int32_t>& own = steps.at(static_cast<size_t>(numbers[i])).rewinds;
    own.insert(own.end(), {numbers[i + 1], numbers[i + 2]});
  }
}

}  // namespace

Steps steps_of(const Arguments& arguments, const llama_vocab* vocab) {
  if (arguments.has("prompts-file")) return steps_of_prompts(arguments);
  const std::vector<int32_t> tokens = input_of(arguments, vocab);
  const std::vector<int32_t> sequences =
      arguments.has("sequences-file")
          ? numbers_in(text_of(arguments, "sequences-file"), "LOCKSTEP_SEQUENCES_FILE")
          : std::vector<int32_t>(tokens.size());
  if (sequences.size() != tokens.size()) throw std::runtime_error("each token needs its sequence");
  Steps steps;
  for (size_t done = 0; done < tokens.size(); done += steps.back().tokens.size()) {
    const size_t rows = std::min(tokens.size() - done, size_of_step(arguments, steps.size()));
    const auto own = [&](std::span<const int32_t> all) {
      return std::vector(all.subspan(done).begin(), all.subspan(done, rows).end());
    };
    steps.push_back({own(tokens), own(sequences)});
  }
  add_rewinds(arguments, steps);
  return steps;
}

size_t count_sequences(const Steps& steps) {
  int32_t last = 0;
  for (const Step& step : steps) last = std::max(last, std::ranges::max(step.sequences));
  return static_cast<size_t>(last) + 1;
}

bool is_plain(const Steps& steps) {
  return count_sequences(steps) == 1 &&
         std::ranges::all_of(steps, [](const Step& step) { return step.rewinds.empty(); });
}

}  // namespace lockstep
