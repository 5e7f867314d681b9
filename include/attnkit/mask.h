// Masks say which keys each query row sees. They are data: nothing compiles at run time.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "attnkit/tensor.h"

namespace attnkit {

/// Query `i` has position `p = i + Sk - Sq` when bottom-right aligned and `p = i` when top-left.
enum class Alignment : std::uint8_t { kBottomRight, kTopLeft };

/// A rectangle of scores.
struct MaskExtent {
  std::int64_t rows = 1, keys = 1;

  friend bool operator==(const MaskExtent&, const MaskExtent&) = default;
};

/// An expression over row `i` and key `j`, both counted from the start of their own sequence.
/// It refers to the caller's arrays, which must be on the device of the queries.
class Mask {
 public:
  /// The most constructors one expression may combine.
  static constexpr int kMaxLeaves = 16;

  struct Node {
    enum class Kind : std::uint8_t {
      kWindow,
      kRanges,
      kPrefix,
      kDocuments,
      kBlocks,
      kBoth,
      kEither,
      kTree,
      kSelected
    };

    Kind kind = Kind::kWindow;
    std::optional<std::int64_t> left{}, right{};    ///< kWindow
    Alignment alignment = Alignment::kBottomRight;  ///< kWindow
    OptionalTensor start{};                         ///< kRanges; absent means 0
    OptionalTensor values{};      ///< range ends, prefix lengths, ids, indices or booleans
    std::int64_t block_size = 1;  ///< kBlocks and kSelected: the keys of a block
    std::int64_t block_rows = 1;  ///< kBlocks
  };

  /// Hides nothing.
  Mask() = default;

  /// `j <= p`.
  static Mask causal(Alignment alignment = Alignment::kBottomRight);
  /// `p - left <= j <= p + right`; an absent bound is no bound.
  static Mask window(std::optional<std::int64_t> left, std::optional<std::int64_t> right = 0,
                     Alignment alignment = Alignment::kBottomRight);
  /// `start[i] <= j < end[i]`, with arrays [Sq], [B, Sq] or [B, H, Sq]; [tokens] when packed.
  static Mask ranges(const TensorView& start, const TensorView& end);
  /// `j < end[i]`.
  static Mask row_ends(const TensorView& end);
  /// `ids[p] == ids[j]`, with ids [Sk] or [B, Sk] ([key tokens] when packed), in any order.
  static Mask documents(const TensorView& ids);
  /// `j < lengths[b]` or `j <= p`.
  static Mask prefix_lm(const TensorView& lengths);
  /// `visible[b, h, i / block_size, j / block_size]`, broadcasting.
  static Mask blocks(const TensorView& visible, std::int64_t block_size);
  /// `visible[b, h, i / block.rows, j / block.keys]`, broadcasting.
  static Mask blocks(const TensorView& visible, MaskExtent block);
  /// `visible[b, h, i, j]`, broadcasting.
  static Mask dense(const TensorView& visible);
  /// Every key before the last Sq and, of those, number `n` if `visible[b, h, i, n]`, which
  /// broadcasts to [B, H, T, T] for any T >= Sq. It suits a tree of draft tokens.
  static Mask tree(const TensorView& visible);
  /// `j / block_size` is among `indices[b, h, i, :]`, which is [B or 1, 1 or kv_heads or H, Sq, n],
  /// or [heads, tokens, n] when packed. They may come in any order, and a repeat counts once. Those
  /// that are negative or past the keys select nothing.
  static Mask selected(const TensorView& indices, std::int64_t block_size = 1);

  /// The same mask, which refuses a call of other lengths, or of packed sequences. So does every
  /// expression that holds it. A cache's sequences may be shorter than `lengths.keys`.
  [[nodiscard]] Mask only_for(MaskExtent lengths) const;

  friend Mask operator&(const Mask& a, const Mask& b);
  friend Mask operator|(const Mask& a, const Mask& b);

  /// The expression in postfix order; empty when nothing is hidden.
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  /// What `only_for` was given.
  [[nodiscard]] const std::optional<MaskExtent>& lengths() const { return lengths_; }

 private:
  explicit Mask(std::vector<Node> nodes, std::optional<MaskExtent> lengths = std::nullopt)
      : nodes_(std::move(nodes)), lengths_(lengths) {}

  std::vector<Node> nodes_;
  std::optional<MaskExtent> lengths_;
};

}  // namespace attnkit
