#include "harness/run/job.hpp"

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "base/error.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "harness/trace/array_file.hpp"

namespace lockstep {
namespace {

constexpr size_t most_tokens = size_t{1} << 24;
constexpr size_t largest_default_step = 512;

std::vector<size_t> default_sizes(size_t input, size_t generated) {
  const size_t singles = generated > 0 ? 0 : std::clamp<size_t>(input / 8, 1, 3);
  const size_t batched = input - singles;
  const size_t chunk = batched < 4 ? 0 : std::clamp<size_t>(batched / 4, 2, largest_default_step);
  std::vector<size_t> sizes;
  for (size_t left = batched - chunk; left > 0; left -= sizes.back()) {
    sizes.push_back(std::min(left, largest_default_step));
  }
  if (chunk > 0) sizes.push_back(chunk);
  sizes.push_back(1);
  return sizes;
}

// An empty cell is a value that was lost. A comma may still end a list, as in Python's `(1,)`.
void refuse_empty_cells(std::string_view text, std::string_view what) {
  size_t commas = 0;
  char previous = ',';
  for (const char next : text) {
    if (next == ',') {
      ++commas;
      if (previous == ',' || previous == '[' || previous == '(')
        throw Error("a {} is missing before comma {} of the list", what, commas);
    }
    if (std::isspace(static_cast<unsigned char>(next)) == 0) previous = next;
  }
}

std::vector<size_t> parse_sizes(std::string_view text) {
  refuse_empty_cells(text, "step size");
  std::vector<size_t> sizes;
  for (const std::string_view size : split(text, ", "))
    sizes.push_back(parse_count(size, "step size"));
  if (sizes.empty() || std::ranges::count(sizes, 0) > 0)
    throw Error("a step needs at least one row");
  return sizes;
}

// The words around the ids in `tensor([[1, 2]], device='cuda:0')` or `[np.int64(1)]`.
bool is_python_wrapping(std::string_view word) {
  return word == "tensor" || word == "array" || word.starts_with("np.int") ||
         word.starts_with("np.uint") || word.starts_with("dtype=") || word.starts_with("device=");
}

}  // namespace

size_t Job::longest() const {
  Timeline timeline;
  for (int32_t step = 0; step < std::ssize(steps); ++step) {
    for (const Rewind& rewind : rewinds) {
      if (rewind.step == step) timeline.rewind(rewind);
    }
    for (size_t row = 0; row < steps[static_cast<size_t>(step)]; ++row)
      timeline.append({.sequence = sequence_of(timeline.size())});
  }
  return timeline.longest();
}

Job Job::with_reset_recorded(size_t vocab) const {
  Job job{seeded_tokens(vocab, rows(), 2), generated, {rows()}, {}, {{1, 0, 0}}};
  job.tokens.insert(job.tokens.end(), tokens.begin(), tokens.end());
  job.steps.insert(job.steps.end(), steps.begin(), steps.end());
  return job;
}

void Job::add_rows(std::span<const Token> more, int32_t sequence) {
  tokens.insert(tokens.end(), more.begin(), more.end());
  sequences.resize(tokens.size(), sequence);
  steps.back() += more.size();
}

Job Job::among_others(size_t vocab) const {
  Job mixed;
  std::span rest(tokens);
  for (const size_t rows : steps) {
    const uint64_t seed = 4 + 2 * mixed.steps.size();
    mixed.steps.push_back(0);
    mixed.add_rows(seeded_tokens(vocab, (rows + 3) / 4, seed), 1);
    mixed.add_rows(rest.first(rows / 2), 0);
    mixed.add_rows(seeded_tokens(vocab, mixed.steps.size() == 1 ? rows + 1 : 1, seed + 1), 2);
    mixed.add_rows(rest.subspan(rows / 2, rows - rows / 2), 0);
    rest = rest.subspan(rows);
  }
  return mixed;
}

Job plan_job(std::vector<Token> tokens, size_t generated, std::string_view steps) {
  if (tokens.empty()) throw Error("the input is empty: there are no tokens");
  if (generated > most_tokens || tokens.size() + generated > most_tokens) {
    throw Error("a run is limited to {} tokens", most_tokens);
  }
  Job job{std::move(tokens), generated, {}};
  const auto sizes =
      steps.empty() ? default_sizes(job.tokens.size(), generated) : parse_sizes(steps);
  for (size_t left = job.rows(); left > 0; left -= job.steps.back()) {
    job.steps.push_back(std::min(left, sizes[std::min(job.steps.size(), sizes.size() - 1)]));
  }
  return job;
}

std::vector<Token> parse_tokens(std::string_view text) {
  refuse_empty_cells(text, "token id");
  std::vector<Token> tokens;
  for (const std::string_view id : split(text, ", \t\r\n[]()")) {
    if (id == "...") throw Error("'...' stands for ids that Python left out; print ids.tolist()");
    if (!is_python_wrapping(id)) tokens.push_back(static_cast<Token>(parse_count(id, "token id")));
  }
  return tokens;
}

std::vector<Token> read_tokens_file(const std::filesystem::path& path) {
  return ArrayFile::has_known_extension(path) ? ArrayFile(path).integers()
                                              : parse_tokens(read_text_file(path));
}

std::vector<std::vector<Token>> read_prompts_file(const std::filesystem::path& path) {
  return concerning(fmt::format("prompts '{}'", path.string()), [&] {
    const std::string text = read_text_file(path);
    std::vector<std::vector<Token>> prompts;
    for (const std::string_view line : split(text, "\n")) {
      auto tokens = concerning(fmt::format("prompt {}", prompts.size() + 1),
                               [&] { return parse_tokens(line); });
      if (!tokens.empty()) prompts.push_back(std::move(tokens));
    }
    if (prompts.empty()) throw Error("it holds no ids");
    return prompts;
  });
}

std::vector<Token> encode_prompt(const std::string& prompt, const AnyModel& model) {
  if (prompt.empty()) throw Error("the prompt is empty");
  return model.tokenizer().encode(prompt);
}

std::string read_text_file(const std::filesystem::path& path, size_t most_bytes) {
  // A stream, not a mapping, so that a pipe works too.
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("cannot open it: {}", std::strerror(errno));
  if (std::filesystem::is_directory(path)) throw Error("this is a folder");
  std::error_code not_regular;
  const size_t size = std::filesystem::file_size(path, not_regular);
  std::string bytes;
  std::array<char, 1 << 16> part{};
  while (file) {
    if (std::max(bytes.size(), not_regular ? 0 : size) > most_bytes)
      throw Error("it is longer than the limit of {} bytes", most_bytes);
    file.read(part.data(), part.size());
    bytes.append(part.data(), static_cast<size_t>(file.gcount()));
  }
  if (file.bad()) throw Error("cannot read it: {}", std::strerror(errno));
  std::string text = replace_all(bytes, "\r\n", "\n");
  if (text.find('\0') != std::string::npos) throw Error("this is not UTF-8 text");
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

std::vector<Token> seeded_tokens(size_t vocab, size_t count, uint64_t seed) {
  std::vector<Token> tokens(count);
  Random random({seed});
  for (Token& token : tokens) token = static_cast<Token>(random.bits() % vocab);
  return tokens;
}

}  // namespace lockstep
