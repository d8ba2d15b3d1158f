#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>

#include "harness/capture/llama_cpp/choosing_sites.hpp"
#include "harness/capture/llama_cpp/family_recorder.hpp"
#include "harness/capture/llama_cpp/graph_recorder.hpp"
#include "harness/capture/llama_cpp/session.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr const char* usage = R"(Records llama.cpp as a Lockstep dump folder.

Usage: lockstep-llama --model MODEL.gguf --output DIR (--prompt TEXT | --tokens 1,2,3 | --tokens-file F)
  --prompts-file F      in place of those: a line of ids for each of several parallel sequences
  --steps 28,10,1       rows in each call; the last size repeats (default: one call)
  --device NAME         cpu (default), gpu for the first one, or a name such as Vulkan0 or CUDA0
  --gpu-layers N        layers on that device (default: all)
  --observe WHAT        all: every node of ggml's graph; kept: those that leave fused kernels on;
                        auto: all, if the logits then stay the same, and else kept; logits: nothing else;
                        sites: a built-in family's sites
                        (default: sites for such a family on the CPU, and else auto)
  --flash-attn on|off   default: on
  --kv TYPE             f32, f16 (default), bf16, q8_0 or q4_0
  --set KEY=NUMBER      overrides a real-valued setting of the model; may be repeated
  --threads N

Under `lockstep verify MODEL --run lockstep-llama` it needs no arguments.
)";

constexpr double change_by_f32_rounding = 1e-5;  // of the logits
// Past this many tokens, scores and probabilities would dwarf the other sites.
constexpr size_t most_tokens_with_scores = 256;

void write_json(const fs::path& path, const json& content) {
  std::ofstream file(path);
  if (!(file << content.dump(-1, ' ', false, json::error_handler_t::replace) << std::endl))
    throw std::runtime_error("cannot write " + path.string());
}

json meta_of(const Arguments& arguments, const Session& session) {
  const llama_context_params& params = session.params;
  const bool flash = params.flash_attn_type == LLAMA_FLASH_ATTN_TYPE_ENABLED;
  // Flash attention casts an f32 cache to f16.
  const auto name_of = [&](ggml_type type) {
    return ggml_type_name(flash && type == GGML_TYPE_F32 ? GGML_TYPE_F16 : type);
  };
  json numerics = {
      {"ggml_kernels", true}, {"attention", flash ? "fused" : "eager"}, {"f16_value_sum", flash}};
  if (params.type_v != params.type_k) numerics["kv_values"] = name_of(params.type_v);
  if (session.device != nullptr) numerics["ggml_gpu_kernels"] = true;
  return {{"model", fs::absolute(arguments["model"]).string()},
          {"backend", "llama.cpp"},
          {"engine", std::string("llama.cpp, with ggml ") + ggml_version()},
          {"device", session.device != nullptr ? ggml_backend_dev_name(session.device) : "cpu"},
          {"precision", "f32"},
          {"kv", name_of(params.type_k)},
          {"numerics", numerics}};
}

bool is_of_a_built_in_family(const Session& session) {
  constexpr std::array families = {"llama", "qwen2", "qwen3", "gemma2", "gemma3", "phi3"};
  const std::string architecture = session.setting("general.architecture");
  const std::string experts = session.setting(architecture + ".expert_count");
  return std::ranges::count(families, architecture) > 0 && (experts.empty() || experts == "0");
}

// The length of the difference over that of the logits, or 1 where only one run's are finite.
double change_in(std::span<const float> logits, std::span<const float> others) {
  double difference = 0;
  double size = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (std::isfinite(logits[i]) != std::isfinite(others[i])) return 1;
    if (!std::isfinite(logits[i])) continue;
    difference += std::pow(static_cast<double>(logits[i]) - others[i], 2);
    size += std::pow(logits[i], 2);
  }
  return difference == 0 ? 0 : std::min(1.0, std::sqrt(difference / size));
}

std::vector<float> record_family(Session& session, const fs::path& dump) {
  size_t tokens = 0;
  for (const Step& step : session.steps) tokens += step.tokens.size();
  FamilyRecorder recorder(dump.c_str(),
                          static_cast<size_t>(llama_model_n_head(session.model.get())),
                          static_cast<size_t>(llama_model_n_head_kv(session.model.get())),
                          tokens <= most_tokens_with_scores && is_plain(session.steps));
  return session.run(session.steps, recorder);
}

std::vector<float> record_nodes(Session& session, const fs::path& dump,
                                std::optional<Observe> observe, std::span<const float> unobserved,
                                json& meta) {
  GraphLister lister;
  session.run({Step{{session.steps[0].tokens[0]}}}, lister);
  GraphListing& listing = lister.listing;
  choose_sites(listing.nodes, observe.value_or(Observe::All));
  if (!observe) {
    GraphRecorder trial(nullptr, listing);
    if (change_in(session.run(session.steps, trial), unobserved) > change_by_f32_rounding)
      choose_sites(listing.nodes, Observe::Kept);
  }
  GraphRecorder recorder(dump.c_str(), listing);
  std::vector<float> logits = session.run(session.steps, recorder);
  write_json(dump / "ggml-graph.json", recorder.graph());
  const bool pairs_neighbours = std::ranges::any_of(listing.nodes, [](const auto& node) {
    return node.op == GGML_OP_ROPE && node.settings[2] == 0;
  });
  meta.update({{"tensors", recorder.tensors()},
               {"sites", "logits"},
               {"qk_order", pairs_neighbours ? "interleaved" : "halves"}});
  return logits;
}

void record(const Arguments& arguments) {
  const std::map<std::string, std::optional<Observe>> modes = {{"all", Observe::All},
                                                               {"kept", Observe::Kept},
                                                               {"logits", Observe::Logits},
                                                               {"auto", {}},
                                                               {"sites", {}}};
  if (arguments.has("observe") && !modes.contains(arguments["observe"]))
    throw std::runtime_error("--observe must be all, kept, auto, logits or sites");
  const fs::path dump = arguments["output"];
  if (fs::exists(dump / "step0"))
    throw std::runtime_error("the output folder holds a dump already");
  Session session(arguments);
  const bool has_sites = is_of_a_built_in_family(session) && session.device == nullptr;
  const std::string mode = arguments.has("observe") ? arguments["observe"]
                           : has_sites              ? "sites"
                                                    : "auto";
  if (mode == "sites" && !has_sites)
    throw std::runtime_error("--observe sites is for a built-in family on the CPU");
  if (mode != "sites" && !is_plain(session.steps))
    throw std::runtime_error("several sequences, or a rewind, need a built-in family on the CPU");

  // Lockstep refuses a dump for as long as this file is in it.
  fs::create_directories(dump);
  if (!std::ofstream(dump / "UNFINISHED")) throw std::runtime_error("cannot write the dump");
  json meta = meta_of(arguments, session);
  std::vector<float> logits;
  if (mode == "sites") logits = record_family(session, dump);
  Recorder nothing(nullptr);
  const std::vector<float> unobserved = session.run(session.steps, nothing);
  if (mode != "sites") logits = record_nodes(session, dump, modes.at(mode), unobserved, meta);
  meta["unobserved_change"] = change_in(logits, unobserved);
  write_json(dump / "meta.json", meta);
  fs::remove(dump / "UNFINISHED");
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  try {
    const lockstep::Arguments arguments = lockstep::parse(argc, argv);
    if (arguments.has("help")) return fputs(lockstep::usage, stdout) < 0 ? 2 : 0;
    lockstep::record(arguments);
    return 0;
  } catch (const std::exception& error) {
    fprintf(stderr, "lockstep-llama: error: %s\n", error.what());
    return 2;
  }
}
