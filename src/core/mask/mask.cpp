#include "attnkit/mask.h"

#include <algorithm>

#include "core/checks.h"
#include "core/mask/band.h"

namespace attnkit {
namespace {

using Node = Mask::Node;
using Kind = Node::Kind;

/// No sequence is long enough to tell a larger bound from the clamped one.
std::optional<std::int64_t> clamped(std::optional<std::int64_t> bound) {
  if (!bound) return std::nullopt;
  return std::clamp<std::int64_t>(*bound, -kMaxLength, kMaxLength);
}

std::vector<Node> joined(const std::vector<Node>& a, const std::vector<Node>& b, Kind join) {
  const std::size_t leaves = (a.size() + b.size()) / 2 + 1;
  if (leaves > Mask::kMaxLeaves) {
    refuse("mask", text("at most ", Mask::kMaxLeaves, " masks in one expression"), text(leaves));
  }
  std::vector<Node> nodes = a;
  nodes.insert(nodes.end(), b.begin(), b.end());
  nodes.push_back({.kind = join});
  return nodes;
}

std::optional<MaskExtent> common_lengths(std::optional<MaskExtent> a, std::optional<MaskExtent> b) {
  if (a && b && *a != *b) {
    refuse("mask", "parts that were made for the same lengths",
           text(a->rows, " x ", a->keys, " and ", b->rows, " x ", b->keys));
  }
  return a ? a : b;
}

std::int64_t block_side(std::int64_t size) {
  if (size < 1) refuse("mask block_size", "a positive size", text(size));
  return std::min<std::int64_t>(size, kMaxLength);
}

}  // namespace

Mask Mask::causal(Alignment alignment) { return window(std::nullopt, 0, alignment); }

Mask Mask::window(std::optional<std::int64_t> left, std::optional<std::int64_t> right,
                  Alignment alignment) {
  const Node node{.left = clamped(left), .right = clamped(right), .alignment = alignment};
  if (left && right && *node.left + *node.right < 0) {
    refuse("mask window", "left + right >= 0 (leave a bound out for no limit)",
           text("left = ", *left, " and right = ", *right));
  }
  return Mask({node});
}

Mask Mask::ranges(const TensorView& start, const TensorView& end) {
  return Mask({Node{.kind = Kind::kRanges, .start = start, .values = end}});
}

Mask Mask::row_ends(const TensorView& end) {
  return Mask({Node{.kind = Kind::kRanges, .values = end}});
}

Mask Mask::documents(const TensorView& ids) {
  return Mask({Node{.kind = Kind::kDocuments, .values = ids}});
}

Mask Mask::prefix_lm(const TensorView& lengths) {
  return Mask({Node{.kind = Kind::kPrefix, .values = lengths}});
}

Mask Mask::blocks(const TensorView& visible, std::int64_t block_size) {
  return blocks(visible, {block_size, block_size});
}

Mask Mask::blocks(const TensorView& visible, MaskExtent block) {
  return Mask({Node{.kind = Kind::kBlocks,
                    .values = visible,
                    .block_size = block_side(block.keys),
                    .block_rows = block_side(block.rows)}});
}

Mask Mask::dense(const TensorView& visible) { return blocks(visible, 1); }

Mask Mask::tree(const TensorView& visible) {
  return Mask({Node{.kind = Kind::kTree, .values = visible}});
}

Mask Mask::selected(const TensorView& indices, std::int64_t block_size) {
  return Mask(
      {Node{.kind = Kind::kSelected, .values = indices, .block_size = block_side(block_size)}});
}

Mask Mask::only_for(MaskExtent lengths) const {
  if (lengths.rows < 0 || lengths.keys < 0) {
    refuse("mask", "lengths of at least 0", text(lengths.rows, " x ", lengths.keys));
  }
  return Mask(nodes_, common_lengths(lengths_, lengths));
}

Mask operator&(const Mask& a, const Mask& b) {
  const auto lengths = common_lengths(a.lengths_, b.lengths_);
  if (a.nodes_.empty()) return Mask(b.nodes_, lengths);
  if (b.nodes_.empty()) return Mask(a.nodes_, lengths);
  return Mask(joined(a.nodes_, b.nodes_, Kind::kBoth), lengths);
}

Mask operator|(const Mask& a, const Mask& b) {
  const auto lengths = common_lengths(a.lengths_, b.lengths_);
  if (a.nodes_.empty() || b.nodes_.empty()) return Mask({}, lengths);
  return Mask(joined(a.nodes_, b.nodes_, Kind::kEither), lengths);
}

}  // namespace attnkit
