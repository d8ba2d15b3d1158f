#include "harness/servers/questions.hpp"

#include "base/random.hpp"
#include "harness/trace/replies.hpp"

namespace lockstep::servers {
namespace {

// Plain prose, on which a trained model is neither sure nor lost. The seed shuffles it.
constexpr std::string_view prose =
    R"(The river rose all through the night, and by morning the lower meadows were under a foot of brown water.
A good loaf needs only flour, water, salt and time, although most bakers would add patience to that list.
When the train finally left the station, the passengers had been waiting on the platform for 95 minutes.
Bees find their way home by the angle of the sun, which they can tell even when the sky is covered with cloud.
The committee met on Tuesday to discuss the budget for the new library, and agreed on almost nothing.
To sort a list quickly, pick one item, put the smaller ones before it, and then repeat this on both halves.
My grandmother kept her letters in a tin box under the stairs, tied in bundles by the year they arrived.
Copper conducts electricity better than iron does, which is why most houses are wired with it today.
After the storm the fishermen walked along the beach and counted the boats that had been thrown on the rocks.
If a shop sells 12 apples for 3 dollars, then a customer who buys 20 of them should expect to pay 5 dollars.
The old map showed a road across the mountains, but nobody in the village had ever heard of anyone using it.
Children learn their first language without lessons, simply by listening to the people who live around them.
In the second half the visiting team changed its defence, and the match became much harder to predict.
A telescope gathers more light than the eye can, so it shows stars that would otherwise be too faint to see.
She opened the window, looked down into the empty street, and wondered why the dogs had stopped barking.
Before you replace the battery, turn the device off and wait until the small green light has gone out.
Most of the world's fresh water is locked in ice, and only a tiny share of it flows in rivers and lakes.
The painter worked on the same view for thirty years, in every season and at every hour of the day.
Prices rise when many people want something that is scarce, and they fall again when the supply catches up.
Nobody noticed the mistake in the recipe until the guests had tasted the soup and put down their spoons.
The first bridges in the region were built of wood, and had to be replaced after nearly every spring flood.
Doctors advise adults to sleep for seven or eight hours, since the body repairs itself mostly at night.
He read the message twice, folded it carefully, and put it in the pocket of his coat without a word.
Volcanic soil is so fertile that farmers return to the slopes within a few years of each eruption.)";

constexpr size_t long_decode = 96;
constexpr size_t short_decode = 16;
constexpr size_t usual_longest = 256 + short_decode;
constexpr size_t past_window = 32;  // tokens of the prompt
constexpr size_t most_by_default = 8192 + past_window + short_decode;

class Writer {
 public:
  Writer(const AnyModel& model, size_t seed)
      : tokenizer_(tokenizer_of(model)), vocab_(model.vocab()), random_({seed}) {}

  // Of about `length` tokens, after those of `start`. It ends within a sentence, so that a model
  // goes on with it.
  Question write(std::string condition, size_t length, size_t tokens, const Question& start = {}) {
    Question question{std::move(condition),      start.ids, start.text, {}, tokens,
                      random_.bits() % (1 << 30)};
    if (tokenizer_ == nullptr) {
      while (question.ids.size() < length)
        question.ids.push_back(static_cast<Token>(random_.bits() % vocab_));
      return question;
    }
    while (tokenizer_->encode(question.text).size() < length + 1)
      question.text += fmt::format("{}{}", question.text.empty() ? "" : " ", next_sentence());
    shorten(question, length);
    return question;
  }

  void shorten(Question& question, size_t length) const {
    std::string& text = question.text;
    if (tokenizer_ == nullptr)
      return question.ids.resize(std::clamp<size_t>(length, 1, question.ids.size()));
    // Far too long a text is cut in proportion first, since each try encodes all of it.
    while ((question.ids = tokenizer_->encode(text)).size() > length || text.ends_with('.')) {
      const size_t end = text.rfind(' ', text.size() * (length + 16) / question.ids.size());
      if (end == std::string::npos) break;
      text.resize(end);
    }
  }

 private:
  std::string_view next_sentence() {
    if (left_.empty()) left_ = split(prose, "\n");
    std::swap(left_[random_.bits() % left_.size()], left_.back());
    const std::string_view sentence = left_.back();
    left_.pop_back();
    return sentence;
  }

  const Tokenizer* tokenizer_;
  size_t vocab_;
  Random random_;
  std::vector<std::string_view> left_;
};

size_t widest_window(const AnyModel& model) {
  size_t widest = 0;
  for (const reference::Node& node : model.graph(usual_longest)) {
    if (const auto* shape = reference::attention_shape(node.op))
      widest = std::max({widest, shape->window, shape->chunk});
  }
  return model.context() == 0 || widest < model.context() ? widest : 0;
}

Question own_question(const AnyModel& model, const Wishes& wishes) {
  Question question{"the given prompt", wishes.prompt, "", {}, wishes.tokens.value_or(long_decode),
                    wishes.seed};
  if (question.ids.size() + question.tokens > longest_reply)
    throw Error("a prompt and its reply are limited to {} tokens", longest_reply);
  if (const Tokenizer* tokenizer = tokenizer_of(model)) {
    try {
      if (const std::string text = tokenizer->decode(question.ids);
          tokenizer->encode(text) == question.ids)
        question.text = text;
    } catch (const Error&) {
      return question;  // the ids spell no text
    }
  }
  return question;
}

}  // namespace

const Tokenizer* tokenizer_of(const AnyModel& model) {
  try {
    return &model.tokenizer();
  } catch (const Error&) {
    return nullptr;
  }
}

Questions questions_for(const AnyModel& model, const Wishes& wishes, size_t context) {
  constexpr size_t least_longest = 48;
  if (wishes.tokens == 0) throw Error("a server must generate at least one token");
  if (wishes.longest && (*wishes.longest < least_longest || *wishes.longest > longest_reply))
    throw Error("--max-tokens must be {} to {} for a server", least_longest, longest_reply);
  const size_t window = widest_window(model);
  Questions questions;
  size_t longest = 0;
  if (!wishes.prompt.empty()) {
    questions.rounds = {{own_question(model, wishes)}};
    longest = wishes.prompt.size() + questions.rounds[0][0].tokens;
  } else {
    const size_t beyond_window = window + past_window + short_decode;
    longest = wishes.longest.value_or(
        beyond_window > most_by_default ? usual_longest : std::max(usual_longest, beyond_window));
    // Some servers keep a place or two for themselves.
    for (const size_t room : {context, model.context()})
      longest = room > 0 ? std::min(longest, room - std::min<size_t>(room, 4)) : longest;
    if (longest < least_longest - 4)
      throw Error("a context of {} tokens is too short to judge", longest);
    Writer writer(model, wishes.seed);
    const size_t decode = wishes.tokens.value_or(std::min(long_decode, longest - 8));
    if (decode + 8 > longest_reply)
      throw Error("a prompt and its reply are limited to {} tokens", longest_reply);
    questions.rounds.push_back({writer.write("a short prompt and a long decode", 8, decode)});
    Question whole =
        writer.write(window > 0 && longest > window ? "a prompt past the window" : "a long prompt",
                     longest - short_decode, short_decode);
    questions.rounds.push_back({whole});
    writer.shorten(whole, whole.ids.size() - std::min<size_t>(60, whole.ids.size() / 2));
    questions.rounds.push_back(
        {writer.write("a repeated prefix", whole.ids.size() + 12, short_decode, whole)});
    questions.rounds.emplace_back();
    for (const size_t length : {6, 11, 17, 24})
      questions.rounds.back().push_back(
          writer.write("several requests at once", length, short_decode));
  }
  if (window >= longest - 1 && window > 0)
    questions.unreached = fmt::format("what lies past the window of {} tokens", window);
  return questions;
}

}  // namespace lockstep::servers
