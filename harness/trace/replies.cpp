#include "harness/trace/replies.hpp"

#include <cmath>
#include <utility>

#include "base/error.hpp"
#include "harness/trace/memory_trace.hpp"
#include "model/vocabulary.hpp"

namespace lockstep {
namespace {

void require_fit_to_judge(const Reply& reply, size_t vocab) {
  constexpr double highest_logprob = 0.2;  // a normaliser in bf16 may be this much too small
  if (reply.prompt.empty()) throw Error("the prompt has no ids");
  if (reply.rows() >= longest_reply)
    throw Error("it has {} tokens with its prompt; the limit is {}", reply.rows() + 1,
                longest_reply);
  require_in_vocabulary(reply.prompt, vocab);
  const auto take = [&](const Logprob& one) {
    if (one.value > highest_logprob)
      throw Error("{:.4g} is no log-probability; it may be a probability, a logit or a loss",
                  one.value);
    if (one.id < 0 || std::cmp_greater_equal(one.id, vocab))
      throw Error("token id {} is outside the model's vocabulary (0 to {})", one.id, vocab - 1);
  };
  for (const OutputToken& token : reply.output) {
    take(token.chosen);
    std::ranges::for_each(token.top, take);
  }
}

// The gap between two logprobs is that between two logits, so it lies on the grid of their type.
// These are the grids of logits from 8 up in bf16, and from 2 up in f16. By chance, at most one gap
// in fifty would lie on them.
class GapCounts {
 public:
  void add(const Reply& reply) {
    for (const OutputToken& token : reply.output) {
      for (size_t i = 1; i < token.top.size(); ++i) {
        const double gap = (token.top[i].value - token.top[0].value) * reply.temperature;
        ++gaps_;
        on_bf16_ += std::abs(std::remainder(gap, 0x1p-4)) < 1.5e-4 ? 1 : 0;
        on_f16_ += std::abs(std::remainder(gap, 0x1p-9)) < 2e-5 ? 1 : 0;
      }
    }
  }

  std::optional<Precision> type() const {
    constexpr size_t enough = 16;
    if (gaps_ < enough) return std::nullopt;
    if (2 * on_bf16_ > gaps_) return Precision::Bf16;
    return 2 * on_f16_ > gaps_ ? std::optional(Precision::F16) : std::nullopt;
  }

 private:
  size_t gaps_ = 0;
  size_t on_bf16_ = 0;
  size_t on_f16_ = 0;
};

}  // namespace

std::unique_ptr<Trace> trace_of_replies(std::string name, ReplySource source, size_t vocab) {
  auto replies = std::make_shared<Replies>(Replies{std::move(source)});
  GapCounts gaps;
  replies->for_each([&](const Reply& reply) {
    require_fit_to_judge(reply, vocab);
    gaps.add(reply);
    ++replies->count;
    replies->rows += reply.rows();
    replies->output_tokens += reply.output.size();
    replies->longest = std::max(replies->longest, reply.rows());
  });
  if (replies->count == 0) throw Error("there is no reply with a token in it");
  replies->type_of_logits = gaps.type();
  auto trace = std::make_unique<MemoryTrace>();
  trace->name = std::move(name);
  trace->replies = std::move(replies);
  return trace;
}

}  // namespace lockstep
