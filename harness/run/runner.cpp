#include "harness/run/runner.hpp"

#include <algorithm>
#include <utility>

#include "base/named.hpp"
#include "base/progress.hpp"
#include "cuda/backend.hpp"
#include "engine/avx/backend.hpp"
#include "engine/session.hpp"
#include "harness/run/substitute.hpp"
#include "reference/graph/session.hpp"

namespace lockstep {
namespace {

constexpr auto backends = std::to_array<Choice<BackendKind>>({{"reference", BackendKind::Reference},
                                                              {"avx", BackendKind::Avx},
                                                              {"cuda", BackendKind::Cuda}});

// Passes either kind of session's sites to a sink, and reports progress as they go by.
class Relay final : public engine::Observer, public reference::Observer {
 public:
  Relay(const AnyModel& model, const RunSpec& spec, const Job& job, Sink* sink)
      : sink_(sink),
        keeps_first_logits_(any_needs(spec.injections, Needs::Samples)),
        layers_(static_cast<double>(model.layers())),
        total_(static_cast<double>(job.rows())),
        progress_(fmt::format("running the {} backend", name_of(spec.backend))) {}

  void start_step(RowRange rows) {
    step_ = rows;
    first_logits_.clear();
  }
  // Of the step's first row, if a fault samples from it.
  std::span<const float> first_logits() const { return first_logits_; }

  bool wants(Site site) const override {
    if (site.name == SiteKind::LayerOut) {
      const double within_step = static_cast<double>(step_.size()) * (site.layer + 1) / layers_;
      progress_.update((static_cast<double>(step_.begin) + within_step) / total_);
    }
    return is_wanted(site) || (keeps_first_logits_ && site.name == SiteKind::Logits);
  }
  void observe(Site site, std::span<const float> values, size_t rows) override {
    if (keeps_first_logits_ && site.name == SiteKind::Logits && first_logits_.empty())
      first_logits_.assign(values.data(), values.data() + values.size() / rows);
    if (is_wanted(site)) sink_->take(site, values, rows);
  }
  void observe(Site site, const Matrix& values) override {
    sink_->take(site, std::span<const double>(values.values), values.rows.size());
  }

 private:
  bool is_wanted(Site site) const { return sink_ != nullptr && sink_->wants(site); }

  Sink* sink_;
  bool keeps_first_logits_;
  std::vector<float> first_logits_;
  double layers_;
  double total_;
  RowRange step_;
  mutable Progress progress_;
};

// Feeds a job step by step to either kind of session, and notes what it fed.
class Driver {
 public:
  Driver(const AnyModel& model, const RunSpec& spec, const Job& job, Sink* sink)
      : model_(model), spec_(spec), job_(job), sink_(sink), relay_(model, spec, job, sink) {
    result_.tokens = job.tokens;
  }

  RunResult run_reference() {
    if (!job_.sequences.empty() || !job_.rewinds.empty())
      throw Error("the reference runs one sequence, without rewinds");
    model_.require_known(job_.tokens);
    reference::Graph graph = model_.graph(job_.rows());
    const size_t most_rows = reference::depends_on_steps(graph) ? 0 : 512;
    reference::Session session(std::move(graph), {spec_.options.threads, spec_.products});
    for (int32_t step = 0; needs(step);)
      choose_next(session.feed(next_known_rows(step, most_rows), &relay_));
    result_.device = fmt::format("{} products", spec_.products->name());
    return std::move(result_);
  }

  RunResult run_engine() {
    const auto backend = spec_.make_backend(model_);
    engine::Session session(model_.for_backends(), *backend,
                            session_limits(spec_, job_, records_attention_weights()));
    if (job_.follows_reset) {
      session.feed(seeded_tokens(model_.vocab(), job_.longest(), 2));
      session.reset();
    }
    for (int32_t step = 0; needs(step); ++step) engine_step(session, step);
    result_.device = backend->device();
    result_.cache = session.cache_stats();
    return std::move(result_);
  }

 private:
  // Without a sink, the last token that is chosen need not be fed.
  bool needs(int32_t step) const {
    return step < std::ssize(job_.steps) &&
           (sink_ != nullptr || result_.tokens.size() < job_.rows());
  }

  void engine_step(engine::Session& session, int32_t step) {
    for (const Rewind& rewind : job_.rewinds) {
      if (rewind.step != step) continue;
      session.rollback(rewind.sequence, static_cast<size_t>(rewind.kept));
      result_.timeline.rewind(rewind);
    }
    const size_t first = result_.timeline.size();
    const std::vector<Token> tokens = next_rows(step);
    std::span<const int32_t> sequences = job_.sequences;
    if (!sequences.empty()) sequences = sequences.subspan(first, tokens.size());
    session.feed({tokens, sequences}, &relay_);
    for (const auto& [sequence, begin, end] : session.aged()) {
      result_.timeline.quantize({step + 1, static_cast<int32_t>(sequence),
                                 static_cast<int32_t>(begin), static_cast<int32_t>(end)});
    }
    const auto logits = session.logits(result_.timeline.rows().back().sequence);
    if (sink_ != nullptr) sink_->take_result(logits);
    if (relay_.first_logits().empty()) return choose_next(logits);
    result_.samples.push_back({result_.timeline.size() - 1, top_of(relay_.first_logits())});
    choose_next(relay_.first_logits());
  }

  // Steps seldom change the reference's values, and each pass decodes all the weights. So it takes
  // as many steps at once as have known tokens, and moves `step` past them.
  std::vector<Token> next_known_rows(int32_t& step, size_t most_rows) {
    const size_t first = result_.timeline.size();
    const size_t end = std::min(result_.tokens.size(), first + most_rows);
    std::vector<Token> tokens;
    do {
      std::ranges::copy(next_rows(step++), std::back_inserter(tokens));
    } while (needs(step) && result_.timeline.size() + job_.steps[static_cast<size_t>(step)] <= end);
    relay_.start_step({first, first + tokens.size()});
    return tokens;
  }

  // Enters a step's rows in the timeline, with any fault in them, and returns their tokens.
  std::vector<Token> next_rows(int32_t step) {
    Timeline& timeline = result_.timeline;
    std::vector<Token> tokens(job_.steps[static_cast<size_t>(step)]);
    relay_.start_step({timeline.size(), timeline.size() + tokens.size()});
    for (Token& token : tokens) {
      const int32_t sequence = job_.sequence_of(timeline.size());
      RowInfo row{result_.tokens[timeline.size()], static_cast<int32_t>(timeline.length(sequence)),
                  step, sequence};
      const Token previous = std::exchange(latest_[sequence], row.token);
      const Token next = result_.tokens[std::min(timeline.size() + 1, result_.tokens.size() - 1)];
      for (const Injection& injection : spec_.injections) {
        if (injection.planter->misfeed != nullptr)
          injection.planter->misfeed({row, previous, next, static_cast<int32_t>(injection.value)});
      }
      timeline.append(row);
      token = row.token;
    }
    return tokens;
  }

  template <typename Logits>
  void choose_next(const Logits& logits) {
    const size_t known = result_.tokens.size();
    if (result_.timeline.size() < known || known == job_.rows()) return;
    result_.tokens.push_back(top_of(logits));
  }

  static Token top_of(const auto& logits) {
    return static_cast<Token>(std::ranges::max_element(logits) - logits.begin());
  }

  bool records_attention_weights() const {
    for (int layer = 0; sink_ != nullptr && layer < static_cast<int>(model_.layers()); ++layer) {
      if (sink_->wants({SiteKind::AttnScores, layer}) || sink_->wants({SiteKind::AttnProbs, layer}))
        return true;
    }
    return false;
  }

  const AnyModel& model_;
  const RunSpec& spec_;
  const Job& job_;
  Sink* sink_;
  Relay relay_;
  RunResult result_;
  std::map<int32_t, Token> latest_;  // that was meant to be fed, by sequence
};

RunResult run_in_order(const AnyModel& model, const RunSpec& spec, const Job& job, Sink* sink) {
  Driver driver(model, spec, job, sink);
  return spec.backend == BackendKind::Reference ? driver.run_reference() : driver.run_engine();
}

// A step of several rows cannot wait for tokens that are chosen from its own logits.
bool batches_generated_tokens(const Job& job) {
  size_t done = 0;
  return std::ranges::any_of(
      job.steps, [&](size_t rows) { return (done += rows) > job.tokens.size() && rows > 1; });
}

}  // namespace

std::string_view name_of(BackendKind kind) { return name_in(backends, kind); }

std::optional<BackendKind> parse_backend(std::string_view name) {
  if (name == "auto") return std::nullopt;
  return require_named(backends, name, "backend").value;
}

engine::SessionLimits session_limits(const RunSpec& spec, const Job& job, bool attention_weights) {
  constexpr size_t poisoned_slots = 32;
  engine::SessionLimits limits{.context = job.longest() + (job.poisons_cache ? poisoned_slots : 0),
                               .step_rows = std::ranges::max(job.steps),
                               .attention_weights = attention_weights,
                               .cache = spec.cache,
                               .poisons_cache = job.poisons_cache};
  for (const int32_t sequence : job.sequences)
    limits.sequences = std::max(limits.sequences, static_cast<size_t>(sequence) + 1);
  for (const Injection& injection : spec.injections)
    limits.context += injection.spare_slots(job.rows());
  return limits;
}

Numerics RunSpec::numerics() const {
  return {
      .precision = backend == BackendKind::Reference ? Precision::F64 : options.precision,
      .eager_attention = false,
      .truncating_accumulator = backend == BackendKind::Cuda && options.precision != Precision::F32,
      .cache = cache};
}

std::unique_ptr<engine::Backend> RunSpec::make_backend(const AnyModel& any_model) const {
  const Model& model = any_model.for_backends();
  if (is_fp8(cache.type))
    throw Error("the avx and cuda backends have no {} cache, so give your own engine with --run",
                cache.name());
  const auto own = backend == BackendKind::Cuda ? cuda::make_backend : avx::make_backend;
  auto faulty =
      with_faults(factory ? factory(options) : own(options), injections, model, options.precision);
  return with_reference_at(std::move(faulty), from_reference, model, options);
}

RunResult run(const AnyModel& model, const RunSpec& spec, const Job& job, Sink* sink) {
  model.require_known(job.tokens);
  if (!batches_generated_tokens(job)) return run_in_order(model, spec, job, sink);
  Job choosing = job;
  choosing.steps = plan_job(job.tokens, job.generated, "").steps;
  RunResult chosen = run_in_order(model, spec, choosing, nullptr);
  if (sink == nullptr) return chosen;
  return run_in_order(model, spec, job.forced(chosen.tokens), sink);
}

}  // namespace lockstep
