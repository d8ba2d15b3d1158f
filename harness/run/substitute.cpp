#include "harness/run/substitute.hpp"

#include "harness/products/library.hpp"
#include "reference/families/decoder.hpp"

namespace lockstep {
namespace {

class SubstitutingBackend final : public engine::ForwardingBackend {
 public:
  SubstitutingBackend(std::unique_ptr<engine::Backend> inner, const std::set<Site>& sites,
                      const Model& model, const engine::BackendOptions& options)
      : ForwardingBackend(std::move(inner)),
        compute_{options.threads, &openblas_products},
        precision_(options.precision == Precision::Tf32 ? Precision::F32 : options.precision) {
    for (reference::Node& node : reference::build_graph(model)) {
      if (sites.contains(node.site)) ops_.emplace(node.site, std::move(node.op));
    }
  }

  void run(Site site, const engine::Op& op) override {
    std::visit([&](const auto& one) { this->run_one(site, one); }, op);
  }

 private:
  // For a reference op. The step's rows are the last of the timeline, if the op needs one.
  struct Inputs {
    std::vector<Matrix> values;
    std::vector<RowInfo> timeline;
  };

  template <typename AnOp>
  void run_one(Site site, const AnOp& op) {
    if constexpr (requires { op.out; }) {
      const bool is_replaced = ops_.contains(site);
      const Inputs inputs = is_replaced ? inputs_of(op, site) : Inputs();
      ForwardingBackend::run(site, op);
      if (is_replaced) replace(site, inputs, op.out);
      const bool is_cached = site.name == SiteKind::KRope || site.name == SiteKind::VProj;
      if (is_cached && ops_.contains({SiteKind::AttnContext, site.layer}))
        latest_[site.name] = copy_of(op.out);
    } else {
      ForwardingBackend::run(site, op);
    }
  }

  void replace(Site site, const Inputs& inputs, engine::Rows out) {
    Timeline timeline;
    for (const RowInfo& row : inputs.timeline) timeline.append(row);
    const size_t end = std::max(timeline.size(), out.count);
    reference::Call call{timeline, {end - out.count, end}, {}, compute_};
    for (const Matrix& input : inputs.values) call.inputs.push_back(&input);
    const Matrix result = reference::evaluate(ops_.at(site), call);
    std::vector<float> stored(result.values.begin(), result.values.end());
    for (float& value : stored) value = round_to(precision_, value);
    write(out, stored);
  }

  Matrix copy_of(engine::Rows rows, size_t first = 0) {
    Matrix values({first, first + rows.count}, rows.width);
    std::ranges::copy(read(rows), values.values.begin());
    return values;
  }

  static Inputs inputs_of(const engine::Embed& op, Site /*site*/) {
    Inputs inputs;
    for (const Token token : op.tokens) inputs.timeline.push_back({.token = token});
    return inputs;
  }
  Inputs inputs_of(const engine::RmsNorm& op, Site /*site*/) { return {{copy_of(op.in)}, {}}; }
  Inputs inputs_of(const engine::Linear& op, Site /*site*/) { return {{copy_of(op.in)}, {}}; }
  Inputs inputs_of(const engine::Add& op, Site /*site*/) {
    return {{copy_of(op.a), copy_of(op.b)}, {}};
  }
  Inputs inputs_of(const engine::GatedActivation& op, Site /*site*/) {
    return {{copy_of(op.gate), copy_of(op.up)}, {}};
  }

  Inputs inputs_of(const engine::Rope& op, Site /*site*/) {
    Inputs inputs{{copy_of(op.in)}, {}};
    for (const int32_t position : op.positions) inputs.timeline.push_back({.position = position});
    return inputs;
  }

  // The backend's cache may be the fault, so this keeps its own.
  Inputs inputs_of(const engine::Attention& op, Site site) {
    const size_t length = op.visible.back().end;
    const size_t first = length - op.queries.count;
    Inputs inputs{{copy_of(op.queries, first)}, std::vector<RowInfo>(length)};
    for (const SiteKind kind : {SiteKind::KRope, SiteKind::VProj}) {
      Matrix& cache = caches_[{kind, site.layer}];
      cache.values.resize(first * cache.cols);
      cache.append(latest_.at(kind));
      cache.rows = {0, length};
      inputs.values.push_back(cache);
    }
    return inputs;
  }

  reference::Compute compute_;
  Precision precision_;  // in which the backend stores a site; its next kernel may count on that
  std::map<Site, reference::Op> ops_;
  std::map<SiteName, Matrix> latest_;  // keys and values of this layer and step
  std::map<Site, Matrix> caches_;
};

}  // namespace

std::unique_ptr<engine::Backend> with_reference_at(std::unique_ptr<engine::Backend> inner,
                                                   const std::set<Site>& sites, const Model& model,
                                                   const engine::BackendOptions& options) {
  if (sites.empty()) return inner;
  return std::make_unique<SubstitutingBackend>(std::move(inner), sites, model, options);
}

}  // namespace lockstep
