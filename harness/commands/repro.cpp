#include "harness/commands/repro.hpp"

#include "base/files.hpp"
#include "base/json_file.hpp"
#include "harness/causes/test_rows.hpp"
#include "harness/commands/check.hpp"
#include "harness/judge/by_replay.hpp"
#include "harness/trace/npy_writer.hpp"
#include "reports/findings.hpp"

namespace lockstep {
namespace {

using namespace reference;

constexpr size_t most_saved_rows = 64;
constexpr size_t most_weights = size_t{1} << 20;

class ReproWriter {
 public:
  ReproWriter(const ReplayPlan& plan, const AnyModel& model, const reports::Finding& finding,
              std::filesystem::path folder)
      : plan_(plan),
        model_(model),
        index_(plan.index_of(site_at(finding.place))),
        node_(plan.graph[index_]),
        folder_(std::move(folder)),
        rows_(rows_near(finding)),
        outputs_(outputs_near(finding)) {
    meta_ = {{"site", node_.site.path()},
             {"step", finding.step},
             {"cause", finding.cause ? Json(finding.cause->name) : Json()},
             {"precision", info(plan.options.numerics.precision).name}};
  }

  void write() {
    const Lifted none;
    const TestRows whole(plan_, none, index_, rows_);
    const TestRows saved(whole, rows_, outputs_);
    write_inputs(saved);
    write_operands(saved);
    std::vector<int32_t> positions;
    for (size_t row = rows_.begin; row < rows_.end; ++row)
      positions.push_back(plan_.trace->timeline[row].position);
    save<int32_t>("positions", {positions.size()}, positions);

    Matrix limits = saved.faultless().noise;
    for (double& limit : limits.values)
      limit = limit == not_judged ? INFINITY : noise_limit * limit;
    const RowShape shape = outputs_ ? RowShape{0, outputs_->size()} : plan_.shape_of(index_);
    save_rows<double>("expected", shape, saved.faultless().values.exact);
    save_rows<float>("actual", shape, saved.actual());
    save_rows<double>("limit", shape, limits);
    write_file(folder_ / "meta.json", meta_.dump(1) + "\n");
  }

 private:
  // A kernel's faults often depend on the rows of its call, so these are of one step and sequence.
  RowRange rows_near(const reports::Finding& finding) const {
    const Timeline& timeline = plan_.trace->timeline;
    const RowSet held = plan_.rows_to_judge(index_);
    const auto belongs = [&](size_t row) {
      return row < timeline.size() && timeline[row].step == finding.step &&
             timeline[row].sequence == finding.sequence && held.contains(row);
    };
    size_t own = 0;
    while (!belongs(own) || timeline[own].position != finding.position) ++own;
    RowRange rows{own, own + 1};
    while (rows.size() < most_saved_rows / 2 && belongs(rows.begin - 1)) --rows.begin;
    while (rows.size() < most_saved_rows && belongs(rows.end)) ++rows.end;
    while (rows.size() < most_saved_rows && belongs(rows.begin - 1)) --rows.begin;
    return rows;
  }

  std::optional<RowRange> outputs_near(const reports::Finding& finding) const {
    const CodedWeight* weight = output_weights(node_.op);
    if (weight == nullptr) return {};
    const size_t count = std::max<size_t>(most_weights / weight->cols, 1);
    const size_t first = (finding.head * node_.type.row().width + finding.column) / count * count;
    return {{first, std::min(first + count, weight->rows)}};
  }

  template <typename Stored, typename Value>
  void save(std::string_view name, const std::vector<size_t>& shape,
            const std::vector<Value>& values) const {
    NpyWriter<Stored>(folder_ / fmt::format("{}.npy", name), shape).append(values).finish();
  }

  template <typename Stored>
  void save_rows(std::string_view name, RowShape shape, const Matrix& values) const {
    std::vector extents{values.rows.size(), shape.width};
    if (shape.heads > 0) extents.insert(extents.begin() + 1, shape.heads);
    save<Stored>(name, extents, values.values);
  }

  void write_inputs(const TestRows& saved) {
    const Signature& signature = signature_of(node_.op);
    meta_["op"] = signature.name;
    if (signature.kind == OpKind::Attention) meta_["kv"] = plan_.options.numerics.cache.name();
    for (size_t i = 0; i < node_.inputs.size(); ++i) {
      const size_t input = node_.inputs[i];
      const Matrix values = reads_other_rows(node_.op, i)
                                ? by_position(saved.values_of(input, {0, rows_.end}))
                                : saved.values_of(input, rows_);
      // A product knows nothing of its input's heads.
      save_rows<float>(
          signature.repeats ? fmt::format("input{}", i) : std::string(signature.inputs[i].name),
          outputs_ ? RowShape{0, values.cols} : plan_.shape_of(input), values);
    }
  }

  Matrix by_position(const Matrix& all) const {
    const std::vector<size_t> history = plan_.trace->timeline.history(rows_.end - 1);
    Matrix own({0, history.size()}, all.cols);
    for (size_t position = 0; position < history.size(); ++position)
      std::ranges::copy(all[history[position]], own[position].begin());
    return own;
  }

  void write_operands(const TestRows& saved) {
    Op op = node_.op;
    if (outputs_) {
      keep_outputs(op, *outputs_);
      meta_.update(
          {{"first_output", outputs_->begin}, {"outputs", output_weights(node_.op)->rows}});
      write_matrix(*output_weights(op));
    }
    const Operands operands = operands_of(op);
    for (const auto& [name, setting] : operands.settings)
      meta_[name] = std::visit([](const auto& value) { return Json(value); }, setting);
    for (const auto& [name, values] : operands.vectors) save<float>(name, {values.size()}, values);
    for (const auto& [name, values] : operands.constants)
      save<double>(name, {values.size()}, values);
    if (operands.table != nullptr) write_entries(*operands.table, saved);
  }

  void write_matrix(const CodedWeight& weight) {
    save_rows<float>("weight", {0, weight.cols}, weight.decode({0, weight.rows}));
    const std::optional<Weight> stored = weight.as_tensor();
    if (!stored) return;
    meta_["weight_type"] = info(stored->type).name;
    if (stored->type == WeightType::F32) return;
    save<std::byte>("weight_bytes", {stored->rows, stored->row_bytes()},
                    std::vector(stored->bytes().begin(), stored->bytes().end()));
  }

  // A table is looked up by the op's input if it has one, and else by the tokens.
  void write_entries(const CodedWeight& table, const TestRows& saved) const {
    std::vector<Token> tokens;
    Matrix entries(rows_, table.cols);
    for (size_t row = rows_.begin; row < rows_.end; ++row) {
      const double id = node_.inputs.empty()
                            ? plan_.trace->timeline[row].token
                            : saved.values_of(node_.inputs[0], {row, row + 1}).values[0];
      tokens.push_back(
          static_cast<Token>(std::min(reference::place_of(id, table.rows), table.rows - 1)));
      std::ranges::copy(table.row(static_cast<size_t>(tokens.back())), entries[row].begin());
    }
    save<int32_t>("tokens", {tokens.size()}, tokens);
    save_rows<float>("weight", {0, table.cols}, entries);
  }

  const ReplayPlan& plan_;
  const AnyModel& model_;
  size_t index_;
  const Node& node_;
  std::filesystem::path folder_;
  RowRange rows_;
  std::optional<RowRange> outputs_;
  Json meta_;
};

reports::Finding choose(const reports::Verdict& verdict, const ReplayPlan& plan,
                        std::optional<Site> site) {
  for (const reports::Finding& finding : verdict.findings) {
    if (!site || site_at(finding.place) == *site) return finding;
  }
  if (!site) throw Error("nothing diverges; name a SITE to get its values anyway");
  const size_t index = plan.index_of(*site);
  if (index == plan.graph.size() || plan.rows_to_judge(index).empty())
    throw Error("trace '{}' does not hold '{}'", plan.trace->name, site->path());
  return finding_at(*site, plan.trace->timeline, plan.rows_to_judge(index).runs().front().begin,
                    "replay");
}

}  // namespace

reports::Finding write_repro(const Trace& trace, const AnyModel& model, JudgeOptions options,
                             std::optional<Site> site, const std::filesystem::path& folder) {
  const PendingOutput output = PendingOutput::new_folder(folder);
  options.products = compute_for(options, model, trace.timeline.size()).products;
  const reports::Verdict verdict = check(trace, model, options);
  const PreparedReplay prepared(graph_of(model, trace), trace, options, trace.all_rows());
  reports::Finding finding = choose(verdict, prepared.plan, site);
  const size_t index = prepared.plan.index_of(site_at(finding.place));
  if (index == prepared.plan.graph.size())
    throw Error("the divergence is in the {}, which no op computes", finding.place.site);
  // A module of a described model may well lack a site inside it, and its values are then computed.
  if (const auto start = prepared.plan.span_start(index); start && !model.is_described()) {
    throw Error("the inputs of {} are not in the trace; record the sites after {}",
                reports::name_of(finding.place), reports::name_of(place_of(*start)));
  }
  ReproWriter(prepared.plan, model, finding, output.path()).write();
  output.commit();
  return finding;
}

}  // namespace lockstep
