#include "tests/fuzz/targets.hpp"

#include <fstream>

#include "base/error.hpp"
#include "base/files.hpp"
#include "base/json_file.hpp"
#include "base/mapped_file.hpp"
#include "base/text.hpp"
#include "harness/commands/check.hpp"
#include "harness/commands/diff.hpp"
#include "harness/commands/gate/manifest.hpp"
#include "harness/commands/replies.hpp"
#include "harness/run/open_trace.hpp"
#include "harness/run/record.hpp"
#include "harness/synth/random_model.hpp"
#include "harness/trace/array_file.hpp"
#include "harness/trace/dump_writer.hpp"
#include "harness/trace/hdf5.hpp"
#include "harness/trace/identity.hpp"
#include "model/tokenizer/readers.hpp"
#include "reports/html.hpp"
#include "reports/json.hpp"
#include "reports/junit.hpp"
#include "reports/markdown.hpp"
#include "reports/text.hpp"
#include "tests/fuzz/quantised.hpp"

// HDF5 loses a little memory each time that it finds a damaged header.
extern "C" const char* __lsan_default_suppressions() { return "leak:libhdf5"; }

namespace lockstep::fuzz {
namespace {

namespace fs = std::filesystem;
using Seeds = std::vector<std::string>;

const fs::path& folder() {
  static const ScratchFolder scratch;
  return scratch.path();
}

fs::path saved(const fs::path& name, std::string_view bytes) {
  fs::create_directories((folder() / name).parent_path());
  fs::remove(folder() / name);  // a mapping of the old file may still be open
  std::ofstream(folder() / name, std::ios::binary) << bytes;
  return folder() / name;
}

std::string contents(const fs::path& name) {
  return std::string(MappedFile(folder() / name).text());
}

// What the parsers are given, whole or in part. It is made once.
struct Samples {
  static ModelRecipe recipe(size_t vocab, WeightType type = WeightType::F16, size_t hidden = 2) {
    return {{.layers = 1,
             .hidden = hidden,
             .ffn = 2,
             .heads = 2,
             .kv_heads = 1,
             .head_dim = 2,
             .vocab = vocab},
            type};
  }

  static Model make_files() {
    write_gguf(recipe(270), folder() / "tokenized.gguf");
    write_gguf(recipe(4, WeightType::Q4_0, 32), folder() / "blocks.gguf");
    write_hf_folder(recipe(270), folder() / "tokenized", 1);
    write_hf_folder(recipe(4), folder() / "whole", 1);
    write_hf_folder(recipe(4), folder() / "sharded", 2);
    return Model(folder() / "whole");
  }

  Samples() : model(make_files()) {
    const auto all = [](Site /*site*/) { return true; };
    trace = capture(model, {}, plan_job({1, 2, 3}, 0, "2,1"), {folder() / "sample.h5", all});
    save_dump_folder(*trace, folder() / "sample", false);
  }

  Model model;
  std::unique_ptr<Trace> trace;
};

const Samples& samples() {
  static const Samples made;
  return made;
}

void use_tokenizer(const Tokenizer& tokenizer) {
  tokenizer.decode(tokenizer.encode("<s>the quick fox, 12 × é\n\t ok"));
}

void use_model(const fs::path& path) {
  const AnyModel model(path, {.spec = Spec::BuiltIn});
  model.weights_id();
  run(model, {}, plan_job({0}, 1, ""), nullptr);
  if (model.bos()) use_tokenizer(model.tokenizer());
}

// A copy of a sample folder, with some of its files replaced: the bytes up to the first zero byte
// name the file, and the rest fills it.
fs::path with_file_replaced(const char* sample, std::string_view bytes) {
  samples();
  const size_t end = std::min(bytes.find('\0'), bytes.size());
  const fs::path name(bytes.substr(0, end));
  // The file stays inside the copy, whatever the bytes say.
  const std::string step = name.parent_path().filename().string();
  if (!name.has_filename() || name.filename().string().starts_with('.') || step.starts_with('.'))
    throw Error("not a name for a file");
  fs::remove_all(folder() / "copy");
  fs::copy(folder() / sample, folder() / "copy",
           fs::copy_options::recursive | fs::copy_options::create_hard_links);
  saved(fs::path("copy") / step / name.filename(), bytes.substr(std::min(end + 1, bytes.size())));
  return folder() / "copy";
}

std::string replacing(const std::string& name, const std::string& bytes) {
  return name + '\0' + bytes;
}

Seeds files_of(const fs::path& sample) {
  samples();
  std::set<std::string> seeds;
  for (const auto& entry : fs::recursive_directory_iterator(folder() / sample)) {
    const fs::path name = entry.path().lexically_relative(folder() / sample);
    if (entry.is_regular_file()) seeds.insert(replacing(name, contents(sample / name)));
  }
  return {seeds.begin(), seeds.end()};
}

void render(const reports::Verdict& verdict) {
  reports::render_text(verdict, false);
  for (const auto format : {reports::render_json, reports::render_junit, reports::render_markdown,
                            reports::render_html})
    format(verdict);
}

void use_trace(const fs::path& path) {
  const auto trace = open_trace(path, samples().model);
  JudgeOptions options;
  options.allow_partial = true;
  options.names_causes = false;  // with sanitizers a search for each damaged file takes minutes
  DiffOptions exactly{options};
  exactly.judge.limits = Limits{};
  reports::render_json(diff(*trace, *trace, exactly));
  reports::render_text(check(*trace, samples().model, options), false);
}

// The library would refuse nearly any damaged file, so the bytes describe a well-formed one: a line
// is
// "@attribute text", or "path rows cols [cols] values...", where the values repeat as needed.
fs::path hdf5_from(std::string_view description) {
  fs::remove(folder() / "made.h5");
  const hdf5::Handle file = hdf5::create_file(folder() / "made.h5");
  hdf5::write_integer(file, "format_version", trace_format_version);
  for (const std::string_view line : split(description, "\n")) {
    const size_t gap = line.find(' ');
    if (gap == std::string_view::npos || gap < 2) throw Error("not a line of a description");
    if (line[0] == '@') {
      hdf5::write_text(file, std::string(line.substr(1, gap - 1)).c_str(),
                       std::string(line.substr(gap + 1)));
      continue;
    }
    const std::vector<std::string_view> words = split(line, " ");
    if (words.size() < 3) throw Error("not a line of a description");
    std::vector<hsize_t> shape;
    double count = 1;
    for (const std::string_view extent : split(words[1], "x"))
      count *= static_cast<double>(shape.emplace_back(parse_count(extent, "extent")));
    if (shape.empty() || count > 4096) throw Error("not a shape to write");
    const bool is_real = words[2].find('.') != std::string_view::npos;
    const hdf5::Dataset dataset(file, std::string(words[0]),
                                is_real ? H5T_IEEE_F32LE : H5T_STD_I32LE, shape, false);
    std::vector<double> values(static_cast<size_t>(count));
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = parse_real(words[2 + i % (words.size() - 2)], "value");
    if (!values.empty()) dataset.write({0, shape[0]}, H5T_NATIVE_DOUBLE, values.data());
  }
  return folder() / "made.h5";
}

Seeds trace_descriptions() {
  const std::string rows = "tokens 3 1 2 3\nsequences 3 0\nsteps 3 0 0 1\nembed 3x2 0.5 -1\n";
  const std::string plain = rows + "positions 3 0 1 2\n";
  return {plain + "logits 1x4 0.5 2\nrows/logits 1 2\nevents/samples 1x2 2 1\n@qk_order halves\n" +
              "@config " + samples().trace->info.config,
          plain +
              "layers/0/q_rope 3x2x2 1.0 2\nlayers/0/attn_scores 3x2x3 0.5\n@precision bf16\n"
              "layers/0/attn_probs 3x6 0.5\n@numerics {\"attention\":\"fused\",\"split_k\":2}",
          rows +
              "positions 3 0 1 1\nevents/rewinds 1x3 1 0 1\nevents/quantizations 1x4 1 0 0 1\n"
              "layers/0/attn_context 3x2x2 0.5\n@kv mixed\n"
              "@numerics {\"cold_keys\":\"f16\",\"cold_values\":\"f16\",\"cold_layers\":[0]}",
          plain + "drift/embed 3x2 0.1\n@drift_classes f32,f16"};
}

// In the format that Lockstep writes, where the library checksums all but the attributes' text.
Seeds small_traces() {
  const auto wanted = [](Site site) { return site.name == SiteKind::Embed; };
  capture(samples().model, {}, plan_job({1, 2}, 0, "2"), {folder() / "small.h5", wanted});
  return {contents("small.h5")};
}

void use_array(std::string_view bytes) {
  const ArrayFile array(saved("array.npy", bytes));
  std::vector<double> values(array.size());
  array.read(0, values);
  if (array.holds_integers()) array.integers();
}

Seeds arrays() {
  samples();
  const std::string floats = contents("sample/step0/embed.npy");
  return {floats, replace_all(replace_all(floats, "False", "True "), "<f4", ">f4"),
          contents("sample/step0/tokens.npy")};
}

Seeds tokenizers() {
  samples();
  return {contents("tokenized/tokenizer.json"), R"({
"model": {"vocab": {"t": 0, "h": 1, "th": 2, "Ġ": 3}, "merges": ["t h"], "unk_token": "h", "ignore_merges": true},
"added_tokens": [{"id": 4, "content": "<s>", "lstrip": true, "normalized": true}],
"normalizer": {"type": "NFKC"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits"},
 {"type": "Split", "pattern": {"Regex": "\\p{L}+|\\s*"}, "behavior": "MergedWithNext"},
 {"type": "Metaspace", "replacement": "_"}, {"type": "ByteLevel"}]}})"};
}

Seeds manifests() {
  return {R"(version = 1
models = { a = "a.gguf", b = { family = "qwen3", layers = 2, tied = true, norm_eps = 1e-6 } }
inputs = { c = { prompt = "d", generate = 4 }, e = { tokens = [1, 2], steps = [2, 1] } }
engines.mine = "true"
[[cases]]
name = "all"
models = ["a", "b"]
inputs = ["c", "e"]
backends = ["mine", "avx"]
precisions = ["f32", "bf16"]
caches = "q8_0"
layers = "0-1"
max_kl = 0.1
exclude = [{ precision = "bf16", backend = "mine" }]
golden = { file = "{model}-{input}.h5", sites = ["layer_out"], last_logits = true }
)"};
}

Seeds verdicts() {
  RunSpec faulty;
  faulty.injections = {parse_injection("attn-scale", samples().model.config())};
  const auto trace = capture(samples().model, faulty, plan_job({1, 2}, 0, "2"),
                             {folder() / "faulty.h5", [](Site /*site*/) { return true; }});
  return {reports::render_compact_json(check(*trace, samples().model, {}))};
}

// Each op and each kind of weight, over the tensors of the sample model.
Seeds graphs() {
  samples();
  const std::string config =
      replace_all(replace_all(contents("whole/config.json"), "\"", "\\\""), "\n", " ");
  return {replace_all(R"({"format":"lockstep-graph","version":1,"model_type":"x","config":"CONFIG",
"layers":1,"context":0,"length":3,
"weights":[{"tensor":"model.embed_tokens.weight","shape":[4,2]},{"tensor":"model.norm.weight","shape":[2]},
 {"parts":[{"weight":0,"offset":0,"shape":[2,4],"strides":[1,2]},{"weight":1,"offset":0,"shape":[4,2],"strides":[0,1]}]}],
"programs":[{"length":0,"buffers":[{"size":4,"dtype":"engine"},{"size":2,"dtype":"engine","input":0},
  {"size":2,"dtype":"f32","weight":0},{"size":1,"dtype":"f32","values":["-inf"]},{"size":2,"dtype":"f32"}],
  "steps":[{"op":"maximum","shape":[],"views":[[4,0,2,1],[2,0,2,1],[3,0,2,0]]},
   {"op":"mul","shape":[2],"views":[[0,0,2,2,1],[1,0,2,0,1],[4,0,2,0,1]]}]},
 {"length":3,"buffers":[{"size":6,"dtype":"engine"},{"size":12,"dtype":"engine","input":0}],
  "steps":[{"op":"cumsum","shape":[2],"views":[[0,0,3,1,2],[1,1,3,1,4]]}]}],
"nodes":[{"op":"given","what":"tokens","inputs":[],"dtype":"integer","heads":0,"width":1},
 {"op":"lookup","inputs":[0],"site":"embed","dtype":"engine","heads":0,"width":2,
  "table":{"weight":0,"offset":0,"shape":[4,2],"strides":[2,1]}},
 {"op":"program","program":0,"weights":[1],"inputs":[1],"layer":0,"dtype":"engine","heads":0,"width":4},
 {"op":"attention","inputs":[2,1,1],"layer":0,"kv_heads":1,"scale":0.5,"window":2,"dtype":"engine","heads":2,"width":2,
  "sinks":{"weight":1,"offset":0,"shape":[2],"strides":[1]}},
 {"op":"choose","inputs":[3],"layer":0,"role":"expert_choice","dtype":"integer","heads":0,"width":2},
 {"op":"indexed_linear","inputs":[3,4],"layer":0,"order_of":4,"dtype":"engine","heads":2,"width":2,
  "weight":{"weight":2,"offset":0,"shape":[4,2,2],"strides":[4,2,1]}},
 {"op":"program","program":1,"weights":[],"inputs":[5],"layer":0,"site":"layer_out","dtype":"engine","heads":0,"width":2},
 {"op":"unknown","name":"x","inputs":[],"site":"other","dtype":"f32","heads":0,"width":2},
 {"op":"linear","inputs":[6],"site":"logits","cap":5,"dtype":"engine","heads":0,"width":4,
  "weight":{"weight":0,"offset":0,"shape":[4,2],"strides":[2,1]}}]})",
                      "CONFIG", config),
          // A formula with rows along its tiles, and one that takes each call as a row.
          replace_all(R"({"format":"lockstep-graph","version":1,"model_type":"x","config":"CONFIG",
"layers":1,"context":0,"length":3,"weights":[{"tensor":"model.embed_tokens.weight","shape":[4,2]}],
"programs":[{"length":3,"tiles":{"count":3,"stride":2,"lane":2},
  "buffers":[{"size":6,"dtype":"bf16"},{"size":8,"dtype":"f32","weight":0},{"size":12,"dtype":"f16"}],
  "steps":[{"op":"dot","shape":[3,4],"views":[[2,0,1,4,1,0],[1,0,2,2,0,1],[1,0,2,0,2,1]]},
   {"op":"softmax","shape":[3],"views":[[2,0,4,4,1],[2,0,4,4,1]]},
   {"op":"dot","shape":[3,2],"views":[[0,0,1,2,1,0],[2,0,4,4,0,1],[1,0,4,0,1,2]]}]},
 {"length":1,"tiles":{"count":2,"stride":1,"lane":2},
  "buffers":[{"size":4,"dtype":"engine"},{"size":2,"dtype":"engine","input":0}],
  "steps":[{"op":"mul","shape":[2],"views":[[0,0,2,2,1],[1,0,2,0,1],[1,0,2,1,0]]}]}],
"nodes":[{"op":"program","program":0,"weights":[0],"inputs":[],"site":"embed","dtype":"engine","heads":0,"width":2,
  "shape":[3,2],"row_axis":0},
 {"op":"program","program":1,"weights":[],"inputs":[0],"site":"logits","dtype":"engine","heads":0,"width":4,"shape":[2,2]},
 {"op":"input","inputs":[],"layer":0,"site":"layer_out","dtype":"engine","heads":0,"width":2,"shape":[2]}]})",
                      "CONFIG", config)};
}

void use_graph(std::string_view bytes) {
  static const auto trace = capture(samples().model, {}, plan_job({1, 2, 3}, 0, "2,1"),
                                    {folder() / "outline.h5", [](Site site) {
                                       return site.name == sites::embed ||
                                              site.name == sites::layer_out ||
                                              site.name == sites::logits;
                                     }});
  render(check(*trace, AnyModel(folder() / "whole", {.graph = saved("graph.json", bytes)}), {}));
}

// Each kind of rule, over the tensors of the sample GGUF file.
Seeds ggml_graphs() {
  using Shape = std::array<size_t, 4>;
  Json nodes = Json::array();
  const auto add = [&](const char* op, Shape shape, const std::vector<size_t>& sources,
                       Json entry = Json::object()) {
    entry.update({{"op", op}, {"shape", shape}, {"sources", Json::array()}});
    entry.emplace("name", "");
    for (const size_t source : sources) {
      const auto own = nodes[source]["shape"].get<Shape>();
      const Shape strides{1, own[0], own[0] * own[1], own[0] * own[1] * own[2]};
      entry["sources"].push_back(
          {{"node", source}, {"offset", 0}, {"shape", own}, {"strides", strides}});
    }
    nodes.push_back(entry);
    return nodes.size() - 1;
  };
  constexpr Shape one{1, 1, 1, 1};
  constexpr Shape row{32, 1, 1, 1};
  constexpr int32_t bits_of_two = 1 << 30;
  const size_t embedding = add("NONE", {32, 4, 1, 1}, {}, {{"name", "token_embd.weight"}});
  const size_t gain = add("NONE", row, {}, {{"name", "output_norm.weight"}});
  const size_t cache = add("NONE", {32, 8, 1, 1}, {}, {{"holds", "cache"}});
  const size_t mask = add("NONE", one, {}, {{"holds", "mask"}, {"by_position", {1, 2, 2}}});
  size_t x = add("GET_ROWS", row, {embedding, add("NONE", one, {}, {{"holds", "tokens"}})});
  x = add("MUL", row, {add("RMS_NORM", row, {x}), gain}, {{"site", "a"}, {"layer", 0}});
  x = add("ROPE", row, {x}, {{"settings", {0, 16, 2, 0, 8, bits_of_two, bits_of_two}}});
  add("SET_ROWS", row, {x, mask, cache});
  x = add("FLASH_ATTN_EXT", row, {x, cache, cache, mask}, {{"settings", {bits_of_two}}});
  const size_t sum = add("SUM_ROWS", one, {add("SWIGLU", {16, 1, 1, 1}, {x})});
  x = add("GATED_DELTA_NET", row, {x, x, x, sum, sum, cache});
  add("MUL_MAT", {4, 1, 1, 1}, {embedding, x}, {{"site", "logits"}});
  return {Json{{"format", "lockstep-ggml-graph"}, {"version", 1}, {"length", 3}, {"nodes", nodes}}
              .dump()};
}

void use_ggml_graph(std::string_view bytes) {
  samples();
  static const Model model(folder() / "blocks.gguf");
  static const auto trace = [] {
    auto own =
        capture(model, {}, plan_job({1, 2, 3}, 0, "2,1"),
                {folder() / "logits.h5", [](Site site) { return site.name == sites::logits; }});
    own->info = {};
    return own;
  }();
  render(check(*trace, AnyModel(model.path(), {.graph = saved("ggml-graph.json", bytes)}), {}));
}

void use_map(std::string_view bytes) {
  static const fs::path dump = [] {
    fs::path own = folder() / "renamed";
    save_dump_folder(*samples().trace, own, false);
    for (const char* step : {"step0", "step1"})
      fs::rename(own / step / "layers.0.q_proj.npy", own / step / "q.npy");
    return own;
  }();
  const AnyModel model(samples().model);
  const PairingOptions options{.map = saved("map.json", bytes)};
  auto trace = open_trace(
      dump, [&](const TraceInfo&, size_t tokens) { return options.sites_of(model, tokens); });
  render(check(*pair_up(std::move(trace), model, options), model, {}));
}

void use_answer(std::string_view bytes) {
  samples();
  static const Model model(folder() / "tokenized.gguf");
  static const servers::Spelling spelling(&model.tokenizer());
  const servers::Question question{.condition = "", .ids = {1}, .tokens = 2};
  for (const servers::Api* api : {&servers::vllm_api, &servers::mlx_api})
    concerning("answer", [&] {
      return servers::read_answer(bytes, *api, question, spelling).as_replies(question);
    });
}

Seeds answers() {
  return {
      R"({"choices":[{"text":"et","finish_reason":"length","token_ids":[260,261],"logprobs":{"tokens":["e","token_id:261"],"token_logprobs":[-1,-2],"top_logprobs":[{"e":-1,"a":-3},null]}}],"usage":{"prompt_tokens":1}})",
      R"({"content":"e","stop_type":"eos","tokens":[260,2],"completion_probabilities":[{"id":260,"bytes":[101],"logprob":-1,"top_logprobs":[{"id":5,"logprob":-2}]}]})",
      R"({"response":"et","done_reason":"length","eval_count":2,"logprobs":[{"token":"e","logprob":-1,"top_logprobs":[{"token":"e","logprob":-1}]},{"token":"t","logprob":-2}]})",
      R"({"output_ids":[7,8],"meta_info":{"finish_reason":{"type":"length"},"output_token_logprobs":[[-1,7,null],[-2,8,null]],"output_top_logprobs":[[[-1,7,null]],[]]}})"};
}

constexpr auto table = std::to_array<Target>({
    {"gguf", [](std::string_view bytes) { use_model(saved("model.gguf", bytes)); },
     []() -> Seeds {
       samples();
       return {contents("tokenized.gguf"), contents("blocks.gguf")};
     }},
    {"safetensors", [](std::string_view bytes) { use_model(with_file_replaced("sharded", bytes)); },
     [] { return files_of("sharded"); }},
    {"tokenizer",
     [](std::string_view bytes) {
       use_tokenizer(Tokenizer(concerning(
           "tokenizer", [&] { return read_tokenizer_json(saved("tokenizer.json", bytes)); })));
     },
     tokenizers},
    {"quantised", use_quantised, quantised_checkpoints},
    {"npy", use_array, arrays},
    {"dump", [](std::string_view bytes) { use_trace(with_file_replaced("sample", bytes)); },
     [] { return files_of("sample"); }},
    {"trace", [](std::string_view bytes) { use_trace(hdf5_from(bytes)); }, trace_descriptions},
    {"hdf5", [](std::string_view bytes) { use_trace(saved("trace.h5", bytes)); }, small_traces},
    {"manifest", [](std::string_view bytes) { gate::read_manifest(saved("gate.toml", bytes)); },
     manifests},
    {"verdict", [](std::string_view bytes) { render(reports::parse_json(std::string(bytes))); },
     verdicts},
    {"answer", use_answer, answers},
    {"replies",
     [](std::string_view bytes) {
       JudgeOptions options;
       options.names_causes = false;  // which would take most of the time
       render(check_replies(saved("replies.jsonl", bytes), samples().model, options));
     },
     []() -> Seeds {
       return {
           R"({"prompt_ids":[1,2],"output_ids":[3,0],"logprobs":[-1.5,-1.25],"top_logprobs":[{"3":-1.5,"1":-1.25},null],"temperature":0.5})"};
     }},
    {"graph", use_graph, graphs},
    {"ggml_graph", use_ggml_graph, ggml_graphs},
    {"map", use_map,
     []() -> Seeds {
       return {
           R"({"format":"lockstep-map","version":1,"sites":{"layers/0/q_proj":{"tensor":"q","column":0}}})",
           R"({"format":"lockstep-map","version":1,"sites":{"layers/0/q_proj":"q"},"unpaired":["r"]})"};
     }},
});

}  // namespace

std::span<const Target> targets() { return table; }

bool accepts(const Target& target, std::string_view bytes) {
  try {
    target.run(bytes);
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace lockstep::fuzz
