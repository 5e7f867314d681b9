// Splits a mask into the band that kernels compute in closed form and the rest, which is planned.
#include <algorithm>

#include "core/describe.h"
#include "core/layout.h"

namespace attnkit {
namespace {

using Node = Mask::Node;
using Kind = Node::Kind;
using Expression = std::span<const Node>;

bool is_operator(const Node& node) {
  return node.kind == Kind::kBoth || node.kind == Kind::kEither;
}

/// The complete operand that ends a run of postfix nodes.
Expression last_operand(Expression nodes) {
  std::size_t size = 0;
  for (int missing = 1; missing > 0; ++size) {
    missing += is_operator(nodes[nodes.size() - 1 - size]) ? 1 : -1;
  }
  return nodes.last(size);
}

class MaskDescriber {
 public:
  MaskDescriber(Keys keys, AttentionProblem& problem)
      : keys_(keys), problem_(problem), q_("q", problem.q) {}

  void intersect(Expression expression) {
    const Node& root = expression.back();
    if (root.kind == Kind::kBoth) {
      const Expression operands = expression.first(expression.size() - 1);
      const Expression second = last_operand(operands);
      intersect(operands.first(operands.size() - second.size()));
      intersect(second);
    } else if (folds_into_band(root)) {
      narrow_band(root);
    } else {
      const bool follows_another = !problem_.mask.empty();
      for (const Node& node : expression) problem_.mask.push_back(described(node));
      if (follows_another) problem_.mask.push_back({.kind = Kind::kBoth});
    }
  }

 private:
  /// Packed and cached sequences each have their own distance between the two alignments.
  [[nodiscard]] bool folds_into_band(const Node& node) const {
    const bool lengths_vary = problem_.packing || keys_ == Keys::kCached;
    return node.kind == Kind::kWindow &&
           (node.alignment == Alignment::kBottomRight || !lengths_vary);
  }

  void narrow_band(const Node& window) {
    const int shift =
        window.alignment == Alignment::kTopLeft ? problem_.q_len() - problem_.k_len() : 0;
    const auto diagonal = [&](std::int64_t offset) {
      return static_cast<int>(std::clamp<std::int64_t>(offset + shift, -kMaxLength, kMaxLength));
    };
    Band& band = problem_.band;
    if (window.left) band.low = std::max(band.low, diagonal(-*window.left));
    if (window.right) band.high = std::min(band.high, diagonal(*window.right));
  }

  Node described(Node node) {
    if (node.kind == Kind::kRanges) {
      if (node.start) node.start = per_row(indices("mask start", *node.start));
      node.values = per_row(indices("mask end", *node.values));
    } else if (node.kind == Kind::kDocuments) {
      node.values = per_key(indices("mask ids", *node.values));
    } else if (node.kind == Kind::kPrefix) {
      node.values =
          indices("mask lengths", *node.values).broadcast_to({problem_.sequences()}, "[batch]");
    } else if (node.kind == Kind::kBlocks) {
      node.values = describe_score_grid(booleans("mask", *node.values),
                                        {node.block_rows, node.block_size}, keys_, problem_);
    } else if (node.kind == Kind::kTree) {
      node.values = per_query_pair(booleans("mask tree", *node.values));
    } else if (node.kind == Kind::kSelected) {
      node.values = selections(indices("mask indices", *node.values));
    }
    return node;
  }

  [[nodiscard]] Argument indices(std::string_view name, const TensorView& view) const {
    return indices_beside(q_, name, view);
  }

  [[nodiscard]] Argument booleans(std::string_view name, const TensorView& view) const {
    const Argument array(name, view);
    array.expect_dtype(DType::kBool);
    array.expect_device_of(q_);
    return array;
  }

  /// Whether the last axis is `length` long and the first, if there is another, spans the batch.
  [[nodiscard]] bool covers(const TensorView& view, int max_rank, int length) const {
    if (view.rank < 1 || view.rank > (problem_.packing ? 1 : max_rank)) return false;
    const bool spans_batch =
        view.rank == 1 || view.shape[0] == 1 || view.shape[0] == problem_.batch();
    return spans_batch && view.shape[view.rank - 1] == length;
  }

  [[nodiscard]] TensorView per_row(const Argument& array) const {
    const int batch = problem_.batch(), heads = problem_.heads(), rows = problem_.q_len();
    const TensorView& view = array.view();
    if (!covers(view, 3, rows)) {
      array.refuse_shape(problem_.packing
                             ? text("shape [query tokens] = [", rows, "]")
                             : text("one value for each query, in shape [", rows, "], [", batch,
                                    ", ", rows, "] or [", batch, ", ", heads, ", ", rows, "]"));
    }
    return Argument(array.name(), view.rank == 2 ? with_axis(view, 1) : view)
        .broadcast_to({batch, heads, rows}, "[batch, heads, queries]");
  }

  [[nodiscard]] TensorView per_key(const Argument& array) const {
    if (keys_ == Keys::kCached && problem_.packing) {
      refuse(array.name(), "no documents mask on a cache with cu_seqlens_q (use masks.ranges)",
             "both");
    }
    const int batch = problem_.batch(), keys = problem_.k_len();
    if (!covers(array.view(), 2, keys)) {
      array.refuse_shape(problem_.packing
                             ? text("shape [key tokens] = [", keys, "]")
                             : text("one value for each ", keys_ == Keys::kCached ? "slot" : "key",
                                    ", in shape [", keys, "] or [", batch, ", ", keys, "]"));
    }
    return array.broadcast_to({batch, keys}, "[batch, keys]");
  }

  [[nodiscard]] TensorView selections(const Argument& array) const {
    const int batch = problem_.batch(), heads = problem_.heads(), rows = problem_.q_len();
    const TensorView view = with_rank(array.view(), 4);
    const std::int64_t own_heads = view.shape[1];
    if (array.view().rank != (problem_.packing ? 3 : 4) ||
        (view.shape[0] != 1 && view.shape[0] != batch) ||
        (own_heads != 1 && own_heads != problem_.kv_heads() && own_heads != heads) ||
        view.shape[2] != rows || view.shape[3] > kMaxLength) {
      const std::string sizes =
          text("1 or ", problem_.kv_heads(), " or ", heads, ", ", rows, ", n]");
      array.refuse_shape(
          problem_.packing ? text("shape [heads, query tokens, n] = [", sizes)
                           : text("shape [batch, heads, queries, n] = [1 or ", batch, ", ", sizes));
    }
    return broadcasting(view);
  }

  /// When sequences are packed, its size limits their queries.
  TensorView per_query_pair(const Argument& array) {
    const TensorView padded = with_rank(array.view(), 4);
    const std::int64_t size = padded.shape[padded.shape[2] == 1 ? 3 : 2];
    if (size != 1 && problem_.packing) {
      int& limit = problem_.packing->max_q_len;
      limit = static_cast<int>(std::min<std::int64_t>(limit, size));
    } else if (size != 1 && size < problem_.q_len()) {
      array.refuse_shape(text("a row and a column for each of the ", problem_.q_len(), " queries"));
    }
    return array.broadcast_to({problem_.sequences(), problem_.heads(), size, size},
                              "[batch, heads, queries, queries]");
  }

  Keys keys_;
  AttentionProblem& problem_;
  Argument q_;
};

/// The keys of a cache are checked where its lengths are read.
void expect_lengths(MaskExtent made_for, Keys keys, const AttentionProblem& problem) {
  const bool keys_fit = keys == Keys::kCached || made_for.keys == problem.k_len();
  if (!problem.packing && made_for.rows == problem.q_len() && keys_fit) return;
  refuse(
      "mask",
      text("the q_len = ", made_for.rows, " and k_len = ", made_for.keys, " that it was made for"),
      problem.packing ? "packed sequences (cu_seqlens_q)"
      : keys == Keys::kCached
          ? text("q_len = ", problem.q_len())
          : text("q_len = ", problem.q_len(), " and k_len = ", problem.k_len()));
}

}  // namespace

void describe_mask(const Mask& mask, bool causal, Keys keys, AttentionProblem& problem) {
  if (const auto& lengths = mask.lengths()) expect_lengths(*lengths, keys, problem);
  if (causal) problem.band.high = 0;
  if (!mask.nodes().empty()) MaskDescriber(keys, problem).intersect(mask.nodes());
}

}  // namespace attnkit
