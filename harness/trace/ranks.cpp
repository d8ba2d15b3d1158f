#include "harness/trace/ranks.hpp"

#include <cstring>
#include <numeric>

#include "base/json_file.hpp"

namespace lockstep {
namespace {

constexpr std::string_view partial_suffix = ".partial";
constexpr std::string_view rank_infix = ".rank";

Site partial_sum_of(Site whole) {
  return {SiteName(fmt::format("{}{}", whole.name.text(), partial_suffix)), whole.layer};
}

void require_same_steps(const Timeline& first, const Timeline& other, size_t rank) {
  const auto key = [](const RowInfo& row) {
    return std::tuple(row.step, row.token, row.position, row.sequence);
  };
  const auto [mine, theirs] = std::ranges::mismatch(first.rows(), other.rows(), {}, key, key);
  const bool first_ends = mine == first.rows().end();
  const bool other_ends = theirs == other.rows().end();
  if (first_ends && other_ends) return;
  if (first_ends || (!other_ends && theirs->step < mine->step))
    throw Error("rank 0 lacks step {}, or some of its rows", theirs->step);
  if (other_ends || mine->step < theirs->step)
    throw Error("rank {} lacks step {}, or some of its rows", rank, mine->step);
  throw Error("ranks 0 and {} were fed different rows in step {}", rank, mine->step);
}

Matrix side_by_side(std::vector<Matrix> shares) {
  if (shares.size() == 1) return std::move(shares.front());
  size_t cols = 0;
  for (const Matrix& share : shares) cols += share.cols;
  Matrix joined(shares.front().rows, cols);
  size_t first = 0;
  for (const Matrix& share : shares) {
    for (size_t row = joined.rows.begin; row < joined.rows.end; ++row)
      std::ranges::copy(share[row], &joined[row][first]);
    first += share.cols;
  }
  return joined;
}

bool have_equal_bits(const Matrix& a, const Matrix& b) {
  return a.values.size() == b.values.size() &&
         std::memcmp(a.values.data(), b.values.data(), a.values.size() * sizeof(double)) == 0;
}

class JoinedRanks final : public Trace {
 public:
  JoinedRanks(std::vector<std::unique_ptr<Trace>> ranks, const KnownSites& known)
      : ranks_(std::move(ranks)), shares_{ranks_.size(), {}} {
    info = ranks_.front()->info;
    timeline = ranks_.front()->timeline;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) take_run(rank);
    if (known.shapes.empty()) throw Error("its ranks cannot be joined without --model");
    std::vector<Site> order;
    for (const Site site : known.order) {
      if (!known.shapes.contains(site)) continue;
      for (const size_t rank : holders_of(partial_sum_of(site)))
        add(order, SiteOfRank{site, rank, true}.site(), {{rank, partial_sum_of(site)}},
            known.shapes.at(site));
      join(order, site, known.shapes.at(site));
    }
    join_loose_tensors();
    require_last_stage(known);
    info.ranks.clear();
    info.sites = declaration_of(order);
    info.shares = shares_.to_json();
  }

  Matrix read(Site site, RowRange rows) const override { return read(pieces_.at(site), rows); }

 private:
  using Pieces = std::vector<std::pair<size_t, Site>>;  // side by side: a rank, and its site

  void take_run(size_t rank) {
    const Trace& own = *ranks_[rank];
    require_same_steps(timeline, own.timeline, rank);
    if (own.sites.empty() && own.loose.empty())
      gaps.push_back(fmt::format("rank {} holds no tensor", rank));
    if (!own.info.ranks.empty() && parse_count(own.info.ranks, "'ranks'") > ranks_.size())
      throw Error("the engine had {} ranks, and {} are there, so a rank may be missing",
                  own.info.ranks, ranks_.size());
    // What any rank states holds for the run, so none may state anything else.
    for (const auto member :
         {&TraceInfo::weights_id, &TraceInfo::sampling, &TraceInfo::generations, &TraceInfo::inputs,
          &TraceInfo::embedded_steps, &TraceInfo::unmodelled, &TraceInfo::engine,
          &TraceInfo::unrecorded_steps, &TraceInfo::adapter, &TraceInfo::overrides}) {
      if ((info.*member).empty()) info.*member = own.info.*member;
      if (!(own.info.*member).empty() && own.info.*member != info.*member)
        throw Error("rank {} differs from an earlier one in '{}'", rank,
                    std::ranges::find(trace_attributes, member, &TraceAttribute::member)->name);
    }
    if (own.info.run != info.run)
      altered.insert(altered.begin(), fmt::format("rank{}, which is of another run", rank));
    take_samples(own, rank);
    add_storage_of(own, fmt::format("rank{}", rank));
  }

  void take_samples(const Trace& own, size_t rank) {
    for (const Sample& sample : own.samples) {
      const auto known = std::ranges::lower_bound(samples, sample.row, {}, &Sample::row);
      if (known == samples.end() || known->row != sample.row) {
        samples.insert(known, sample);
      } else if (known->token != sample.token) {
        gaps.push_back(fmt::format("rank {} chose id {} in step {}, and an earlier rank id {}",
                                   rank, sample.token, timeline[sample.row].step, known->token));
      }
    }
  }

  std::vector<size_t> holders_of(Site site) const {
    std::vector<size_t> holders;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      if (ranks_[rank]->sites.contains(site)) holders.push_back(rank);
    }
    return holders;
  }

  const StoredSite& stored_at(const Pieces::value_type& piece) const {
    return ranks_[piece.first]->sites.at(piece.second);
  }

  Matrix read(const Pieces& pieces, RowRange rows) const {
    std::vector<Matrix> shares;
    for (const auto& [rank, site] : pieces) shares.push_back(ranks_[rank]->read(site, rows));
    return side_by_side(std::move(shares));
  }

  // Nothing says yet how wide such a tensor should be. So it is one copy if all the ranks have the
  // same bits, and else their shares.
  void join_loose_tensors() {
    std::map<std::string_view, std::vector<const LooseTensor*>> by_name;  // then by rank
    std::vector<std::string_view> order;
    is_loose_in_order = true;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      is_loose_in_order &= ranks_[rank]->is_loose_in_order;
      for (const LooseTensor& tensor : ranks_[rank]->loose) {
        const auto [entry, is_new] = by_name.try_emplace(tensor.name, ranks_.size());
        if (is_new) order.push_back(tensor.name);
        entry->second[rank] = &tensor;
      }
    }
    for (const std::string_view own_name : order) loose.push_back(joined(by_name[own_name]));
  }

  static LooseTensor joined(std::vector<const LooseTensor*> by_rank) {
    const auto first = std::ranges::find_if(by_rank, [](auto* one) { return one != nullptr; });
    LooseTensor whole = **first;
    const StoredSite& stored = (*first)->stored;
    const auto lines_up = [&](const LooseTensor* other) {
      return other != nullptr && !other->grows && other->stored.rows.runs() == stored.rows.runs();
    };
    const auto is_a_copy = [&](const LooseTensor* other) {
      return std::ranges::all_of(stored.rows.parts(stored.shape.cols()), [&](RowRange rows) {
        return have_equal_bits(whole.read(rows), other->read(rows));
      });
    };
    std::vector<const LooseTensor*> shares;
    std::ranges::copy_if(by_rank, std::back_inserter(shares), lines_up);
    if (shares.size() < 2 || std::all_of(shares.begin() + 1, shares.end(), is_a_copy))
      shares = {*first};
    for (const LooseTensor* own : by_rank) {
      whole.columns_by_rank.push_back(std::ranges::count(shares, own) > 0 ? own->stored.shape.cols()
                                                                          : 0);
    }
    if (shares.size() == 1) return whole;
    whole.widest_row = std::reduce(whole.columns_by_rank.begin(), whole.columns_by_rank.end());
    whole.stored.shape = {0, whole.widest_row};
    whole.read = [shares](RowRange rows) {
      std::vector<Matrix> values;
      values.reserve(shares.size());
      for (const LooseTensor* share : shares) values.push_back(share->read(rows));
      return side_by_side(std::move(values));
    };
    return whole;
  }

  void add(std::vector<Site>& order, Site site, const Pieces& pieces, RowShape in_model) {
    StoredSite joined{{}, stored_at(pieces.front()).rows};
    size_t cols = 0;
    for (const auto& piece : pieces) {
      const StoredSite& own = stored_at(piece);
      if (own.rows.runs() != joined.rows.runs())
        throw Error("ranks {} and {} hold different rows of '{}'", pieces.front().first,
                    piece.first, piece.second.path());
      shares_.by_site[site].push_back({piece.first, {cols, cols + own.shape.cols()}});
      cols += own.shape.cols();
    }
    const size_t width = site.layout() == SiteLayout::Keys ? timeline.longest() : in_model.width;
    joined.shape =
        in_model.heads > 0 && cols % width == 0 ? RowShape{cols / width, width} : RowShape{0, cols};
    sites[site] = joined;
    pieces_[site] = pieces;
    order.push_back(site);
  }

  bool are_copies(const Pieces& a, const Pieces& b) const {
    const StoredSite& stored = stored_at(a.front());
    const auto is_equal = [&](RowRange rows) {
      return have_equal_bits(read(a, rows), read(b, rows));
    };
    return stored.rows.runs() == stored_at(b.front()).rows.runs() &&
           std::ranges::all_of(stored.rows.parts(stored.shape.cols() * a.size()), is_equal);
  }

  // Each list makes up the site once. Where there are more ranks than KV heads, neighbours hold the
  // same share.
  std::vector<Pieces> copies_of(Site site, RowShape in_model) const {
    const bool has_keys = site.layout() == SiteLayout::Keys;
    const size_t needed = has_keys ? in_model.heads : in_model.cols();
    std::vector<Pieces> copies;
    Pieces narrow;
    size_t held = 0;
    for (const size_t rank : holders_of(site)) {
      const RowShape shape = stored_at({rank, site}).shape;
      const size_t own = has_keys ? shape.heads : shape.cols();
      if (own >= needed) {
        copies.push_back({{rank, site}});
      } else {
        narrow.emplace_back(rank, site);
        held += own;
      }
    }
    if (narrow.empty()) return copies;
    const size_t repeats = held / needed;
    const bool may_be_padded = site.name == sites::logits && repeats == 1;
    if (repeats == 0 || narrow.size() % repeats != 0 || (held % needed != 0 && !may_be_padded)) {
      throw Error("the ranks' shares of '{}' come to {} where {} are needed{}", site.path(), held,
                  needed, repeats == 0 ? "; a rank may be missing" : "");
    }
    const size_t first = copies.size();
    copies.resize(first + repeats);
    for (size_t i = 0; i < narrow.size(); ++i) copies[first + i % repeats].push_back(narrow[i]);
    return copies;
  }

  void join(std::vector<Site>& order, Site site, RowShape in_model) {
    const std::vector<Pieces> copies = copies_of(site, in_model);
    for (size_t i = 0; i < copies.size(); ++i) {
      if (i == 0) {
        add(order, site, copies[i], in_model);
      } else if (!are_copies(copies[0], copies[i])) {
        add(order, SiteOfRank{site, copies[i].front().first}.site(), copies[i], in_model);
      }
    }
  }

  // Nothing else would show that the last stage of a pipeline is absent.
  void require_last_stage(const KnownSites& known) const {
    const auto last_layer_in = [](const auto& by_site) {
      int last = no_layer;
      for (const auto& entry : by_site) last = std::max(last, entry.first.layer);
      return last;
    };
    // Paired tensors need the logits in any case.
    if (last_layer_in(sites) == last_layer_in(known.shapes) || sites.contains({sites::logits}) ||
        !loose.empty())
      return;
    throw Error("no rank holds the last layer or the logits; rank {} may be missing",
                ranks_.size());
  }

  std::vector<std::unique_ptr<Trace>> ranks_;
  Shares shares_;
  std::map<Site, Pieces> pieces_;
};

}  // namespace

Site SiteOfRank::site() const {
  return {SiteName(fmt::format("{}{}{}{}", whole.name.text(), is_partial_sum ? partial_suffix : "",
                               rank_infix, rank)),
          whole.layer};
}

std::optional<SiteOfRank> SiteOfRank::of(Site site) {
  std::string_view name = site.name.text();
  const size_t infix = name.rfind(rank_infix);
  if (infix == std::string_view::npos) return std::nullopt;
  const std::string_view number = name.substr(infix + rank_infix.size());
  if (number.empty() || number.find_first_not_of("0123456789") != std::string_view::npos)
    return std::nullopt;
  name = name.substr(0, infix);
  const bool is_partial = name.ends_with(partial_suffix);
  name.remove_suffix(is_partial ? partial_suffix.size() : 0);
  return SiteOfRank{{SiteName(name), site.layer}, parse_count(number, "rank"), is_partial};
}

// A site is a list of its ranks, each followed by its number of columns.
Shares Shares::parse(std::string_view text) {
  if (text.empty()) return {};
  return concerning("'shares'", [&] {
    const Json json = parse_json_object(text);
    Shares shares{field<uint16_t>(json, "ranks"), {}};
    const Json sites = field<Json>(json, "sites");
    for (const auto& [path, list] : sites.items()) {
      const auto numbers = field<std::vector<uint32_t>>(sites, path);
      for (size_t i = 0, first = 0; i + 1 < numbers.size(); first += numbers[i + 1], i += 2)
        shares.by_site[parse_open_site(path)].push_back(
            {numbers[i], {first, first + numbers[i + 1]}});
    }
    return shares;
  });
}

std::string Shares::to_json() const {
  Json sites = Json::object();
  for (const auto& [site, shares] : by_site) {
    for (const Share& share : shares) {
      sites[site.path()].push_back(share.rank);
      sites[site.path()].push_back(share.columns.size());
    }
  }
  return Json{{"ranks", ranks}, {"sites", sites}}.dump();
}

std::optional<size_t> Shares::rank_at(Site site, size_t column) const {
  const auto shares = by_site.find(site);
  if (shares == by_site.end()) return std::nullopt;
  const auto share = std::ranges::upper_bound(shares->second, column, {},
                                              [](const Share& one) { return one.columns.end; });
  return share == shares->second.end() ? std::nullopt : std::optional(share->rank);
}

KnownSites sites_of_a_rank(KnownSites known) {
  for (const auto& [site, shape] : std::map(known.shapes))
    known.shapes[partial_sum_of(site)] = shape;
  // So that one head's keys are not taken for several heads, flattened.
  for (auto& [site, shape] : known.shapes)
    shape.heads = site.layout() == SiteLayout::Keys ? 1 : shape.heads;
  for (const auto& [alias, site] : std::map(known.aliases))
    known.aliases[alias + std::string(partial_suffix)] = partial_sum_of(site);
  return known;
}

std::unique_ptr<Trace> join_ranks(std::vector<std::unique_ptr<Trace>> ranks,
                                  const KnownSites& known) {
  return std::make_unique<JoinedRanks>(std::move(ranks), known);
}

}  // namespace lockstep
