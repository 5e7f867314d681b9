// Splits a mask into the band that kernels compute in closed form and the rest, which is planned.
#include <algorithm>

#include "core/describe.h"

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
  explicit MaskDescriber(AttentionProblem& problem) : problem_(problem), q_("q", problem.q) {}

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
  /// Packed sequences each have their own distance between the two alignments.
  [[nodiscard]] bool folds_into_band(const Node& node) const {
    return node.kind == Kind::kWindow &&
           (node.alignment == Alignment::kBottomRight || !problem_.packing);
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
      const Argument visible("mask", *node.values);
      visible.expect_dtype(DType::kBool);
      visible.expect_device_of(q_);
      node.values = describe_score_grid(visible, node.block_size, problem_);
    }
    return node;
  }

  [[nodiscard]] Argument indices(std::string_view name, const TensorView& view) const {
    const Argument array(name, view);
    array.expect_indices();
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
    const int batch = problem_.batch(), keys = problem_.k_len();
    if (!covers(array.view(), 2, keys)) {
      array.refuse_shape(problem_.packing ? text("shape [key tokens] = [", keys, "]")
                                          : text("one value for each key, in shape [", keys,
                                                 "] or [", batch, ", ", keys, "]"));
    }
    return array.broadcast_to({batch, keys}, "[batch, keys]");
  }

  AttentionProblem& problem_;
  Argument q_;
};

}  // namespace

void describe_mask(const Mask& mask, bool causal, AttentionProblem& problem) {
  if (causal) problem.band.high = 0;
  if (!mask.nodes().empty()) MaskDescriber(problem).intersect(mask.nodes());
}

}  // namespace attnkit
