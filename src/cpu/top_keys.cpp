// The indexer. In each round the threads score some queries' keys, and then select among them.
#include <algorithm>
#include <functional>
#include <span>
#include <vector>

#include "core/sequences.h"
#include "cpu/arrays.h"
#include "cpu/call_kernels.h"
#include "cpu/operations.h"
#include "cpu/tile_sets.h"

namespace attnkit::cpu {
namespace {

/// A block's rows, one for each head of each token, stay in L2 and share the keys' transposition.
constexpr int kBlockRows = 8 * kTileSize, kMostBlockTokens = 32;
/// A task's keys. Loading its queries takes under 1% of its time.
constexpr int kStripKeys = 8 * kTileSize;
/// A round's scores, unless one block has more: 16 MB in fp32.
constexpr std::int64_t kRoundScores = 1 << 22;

/// Neighbouring queries of one sequence.
struct Block {
  Sequence sequence;
  int batch = 0;
  Range tokens;
  int keys = 0;            ///< that the last sees, or 0 if each query takes all that it sees
  std::int64_t start = 0;  ///< in the round's scores

  [[nodiscard]] std::int64_t pitch() const { return round_up(keys, kTileSize); }
  [[nodiscard]] std::int64_t scores() const { return tokens.size() * pitch(); }
  [[nodiscard]] std::int64_t scores_of(int token) const {
    return start + (token - tokens.begin) * pitch();
  }
};

int tokens_per_block(const AttentionProblem& problem) {
  return std::clamp(kBlockRows / problem.heads(), 1, kMostBlockTokens);
}

std::vector<Block> blocks_of(const TopKeysProblem& problem) {
  const Sequences sequences = sequences_of(problem.attention);
  const int step = tokens_per_block(problem.attention);
  std::vector<Block> blocks;
  for (int index = 0; index < sequences.count; ++index) {
    const Sequence sequence = sequences[index];
    for (int first = 0; first < sequence.q_len; first += step) {
      const Range tokens{first, std::min(first + step, sequence.q_len)};
      const int keys = problem.attention.band.keys_of(sequence, tokens.end - 1).size();
      blocks.push_back(
          {sequence, sequences.batch_of(index), tokens, keys > problem.count ? keys : 0});
    }
  }
  return blocks;
}

/// Keys lie along the vectors, so the sum over heads never crosses lanes.
template <class T>
class Scorer {
 public:
  Scorer(const TopKeysProblem& problem, const CallKernels<T>& kernels)
      : problem_(problem),
        kernels_(kernels),
        weights_(tiles_for(tokens_per_block(problem.attention) * problem.attention.heads())),
        queries_(std::ssize(weights_), problem.attention.qk_dim()),
        keys_(1, problem.attention.qk_dim()),
        products_(allocate<Tile<T>>(1)) {}

  void score(const Block& block, Range keys, T* scores) {
    const TaskScope scope(kernels_.tiled);
    const AttentionProblem& of = problem_.attention;
    const int heads = of.heads(), rows = block.tokens.size() * heads;
    load_queries(block, rows);
    for (int first = keys.begin; first < keys.end; first += kTileSize) {
      const int width = std::min(kTileSize, keys.end - first);
      const auto key_at = [&](int at) {
        return Index{block.batch, block.sequence.k_begin + first + at};
      };
      kernels_.tiled.load_dotted(rows_at(of.k, width, of.qk_dim(), key_at), 1, keys_[0]);
      for (int panel = 0; panel < tiles_for(rows); ++panel) {
        const int base = panel * kTileSize, height = std::min(kTileSize, rows - base);
        kernels_.tiled.dot_keys(queries_[panel], keys_[0], of.qk_dim(), {{0, height}, width},
                                products_[0]);
        for (int token = base / heads; token * heads < base + height; ++token) {
          const int head_zero = token * heads - base;
          const Range own{std::max(head_zero, 0), std::min(head_zero + heads, height)};
          T* sums = scores + block.scores_of(block.tokens.begin + token) + first;
          if (head_zero >= 0) std::fill_n(sums, kTileSize, 0);
          kernels_.add_rectified(products_[0], {own, width}, weights_[panel], sums);
        }
      }
    }
  }

 private:
  void load_queries(const Block& block, int rows) {
    const TensorView& q = problem_.attention.q;
    const int heads = problem_.attention.heads();
    for (int panel = 0; panel < tiles_for(rows); ++panel) {
      const int base = panel * kTileSize, height = std::min(kTileSize, rows - base);
      const auto row_at = [&](int at) {
        const int token = block.tokens.begin + (base + at) / heads;
        return Index{block.batch, block.sequence.q_begin + token, (base + at) % heads};
      };
      kernels_.tiled.load_keys(rows_at(q, height, q.shape[3], row_at), KeyUse::kDots,
                               queries_[panel]);
      for (int at = 0; at < height; ++at) {
        weights_[panel].at[at] = read_at<T>(problem_.weights, row_at(at));
      }
    }
  }

  const TopKeysProblem& problem_;
  const CallKernels<T>& kernels_;
  std::vector<PerRow<T>> weights_;
  TileSets<T> queries_, keys_;
  Buffer<Tile<T>> products_;
};

template <class T>
class Selector {
 public:
  Selector(const TopKeysProblem& problem, const TensorView& out, int most_keys)
      : problem_(problem), out_(out), ranks_(allocate<RankOf<T>>(most_keys)) {}

  void select(const Block& block, int token, const T* scores) {
    const int keys = problem_.attention.band.keys_of(block.sequence, token).size();
    auto* row = reinterpret_cast<std::int32_t*>(
        address_of(out_, {block.batch, 0, block.sequence.q_begin + token}));
    int written = 0;
    const auto write = [&](int key) { row[written++ * out_.strides[3]] = key; };
    if (keys > problem_.count) {
      return for_each_best({scores + block.scores_of(token), static_cast<std::size_t>(keys)},
                           write);
    }
    while (written < problem_.count) write(written < keys ? written : -1);
  }

 private:
  void for_each_best(std::span<const T> scores, auto visit) {
    RankOf<T>* ranks = ranks_.get();
    RankOf<T>* last = ranks + problem_.count - 1;
    std::ranges::transform(scores, ranks, [](T score) { return rank_of(score); });
    std::nth_element(ranks, last, ranks + scores.size(), std::greater());
    auto ties = std::count(ranks, last + 1, *last);
    for (int key = 0; key < std::ssize(scores); ++key) {
      const RankOf<T> rank = rank_of(scores[key]);
      if (rank > *last || (rank == *last && ties-- > 0)) visit(key);
    }
  }

  const TopKeysProblem& problem_;
  const TensorView& out_;
  Buffer<RankOf<T>> ranks_;
};

/// Tokens before the first packed sequence or after the last select nothing.
void clear_unused_tokens(const AttentionProblem& problem, const TensorView& out) {
  const Sequences sequences = sequences_of(problem);
  if (!sequences.packed()) return;
  const auto clear = [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t token = begin; token < end; ++token) {
      for (std::int64_t at = 0; at < out.shape[3]; ++at) {
        static_cast<std::int32_t*>(out.data)[offset_of(out, {0, 0, token, at})] = -1;
      }
    }
  };
  clear(0, sequences.q_offsets[0]);
  clear(sequences.q_offsets[sequences.count], problem.q_len());
}

}  // namespace

template <class T>
void top_keys(const TopKeysProblem& problem, const TensorView& out, const Context& context) {
  if (out.elements() == 0) return;
  const AttentionProblem& of = problem.attention;
  clear_unused_tokens(of, out);
  std::vector<Block> blocks = blocks_of(problem);
  std::int64_t total = 0, capacity = kRoundScores;
  int most_keys = 0;
  for (const Block& block : blocks) {
    total += block.scores();
    capacity = std::max(capacity, block.scores());
    most_keys = std::max(most_keys, block.keys);
  }
  const Workers workers(context, static_cast<double>(total) * of.heads() * of.qk_dim() +
                                     static_cast<double>(out.elements()));
  const CallKernels<T> kernels(of);
  auto scorers = workers.make_team<Scorer<T>>(total, problem, kernels);
  auto selectors = workers.make_team<Selector<T>>(row_count(out), problem, out, most_keys);
  const Buffer<T> scores = allocate<T>(std::min(total, capacity));

  struct Task {
    const Block* block;
    int first;  ///< a key or a token
  };
  std::vector<Task> strips, queries;
  for (auto block = blocks.begin(); block != blocks.end(); strips.clear(), queries.clear()) {
    for (std::int64_t used = 0; block != blocks.end() && used + block->scores() <= capacity;
         used += block++->scores()) {
      block->start = used;
      for (int key = 0; key < block->keys; key += kStripKeys) strips.push_back({&*block, key});
      for (int token = block->tokens.begin; token < block->tokens.end; ++token) {
        queries.push_back({&*block, token});
      }
    }
    workers.for_each(std::ssize(strips), [&](int worker, std::int64_t task) {
      const auto [own, first] = strips[task];
      scorers[worker].score(*own, {first, std::min(first + kStripKeys, own->keys)}, scores.get());
    });
    workers.for_each(std::ssize(queries), [&](int worker, std::int64_t task) {
      selectors[worker].select(*queries[task].block, queries[task].first, scores.get());
    });
  }
}

ATTNKIT_INSTANTIATE(top_keys)

}  // namespace attnkit::cpu
