// Checked, normalised descriptions of a call. Backends trust everything here except the values
// inside GPU index arrays.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "attnkit/mask.h"
#include "attnkit/merge.h"
#include "attnkit/tensor.h"
#include "core/host_device.h"
#include "core/mask/band.h"

namespace attnkit {

/// The widest head on a GPU: a latent of 512 with its RoPE part.
inline constexpr int kMaxGpuDim = 576;

/// Whether `part` is a view of the first columns of `whole`, which is alike on the other axes.
inline bool starts_rows_of(const TensorView& part, const TensorView& whole) {
  for (int axis = 0; axis < part.rank; ++axis) {
    if (part.shape[axis] > 1 && part.strides[axis] != whole.strides[axis]) return false;
  }
  return part.data == whole.data && whole.elements() > 0 &&
         part.shape[part.rank - 1] <= whole.shape[part.rank - 1];
}

/// Sequences laid end to end. Tokens outside every sequence get zero results and gradients.
struct Packing {
  TensorView cu_seqlens_q, cu_seqlens_k;  ///< [sequences + 1], int32 or int64
  /// The longest sequence that the bias and the dense or block masks cover.
  int max_q_len = kMaxLength, max_k_len = kMaxLength;
};

struct Dropout {
  double probability = 0.0;
  std::uint64_t seed = 0;
  const std::int64_t* seed_offset = nullptr;
};

/// Where the mask's tables are. Without memory or a way to keep it, a call fills scratch memory.
struct MaskPlanMemory {
  void* memory = nullptr;
  bool filled = false;  ///< by an earlier call; or else this one fills it
  const std::function<void*(std::size_t bytes)>* keep = nullptr;
};

/// Optional arrays have their full rank, with extent 1 and stride 0 on the axes they broadcast
/// over, and may be of any floating-point (or, for indices, either integer) dtype.
struct AttentionProblem {
  TensorView q, k, v;  ///< [batch, seq, heads, dim]; packed arrays have batch 1
  std::optional<Packing> packing;
  double scale = 1.0;

  /// A key is visible when both `band` and `mask` allow it.
  Band band;
  /// What does not fold into `band`, in postfix order. Arrays: kRanges [batch, heads, seq],
  /// kPrefix [sequences], kDocuments [batch, seq], kBlocks and kTree
  /// [sequences, heads, rows, columns], kSelected [batch or 1, 1 or kv_heads or heads, seq, n].
  std::vector<Mask::Node> mask;
  MaskPlanMemory mask_plan;
  /// Takes every selection to be empty, for a backward whose other keys another kernel takes.
  bool regular_keys_only = false;

  double softcap = 0.0;         ///< 0 when off
  OptionalTensor alibi_slopes;  ///< [sequences, heads]
  OptionalTensor bias;          ///< [sequences, heads, rows, keys]
  OptionalTensor sinks;         ///< [heads]
  Dropout dropout;

  bool deterministic = false;
  bool fp64_arithmetic = false;  ///< also set for fp64 arrays

  [[nodiscard]] int batch() const { return static_cast<int>(q.shape[0]); }
  [[nodiscard]] int q_len() const { return static_cast<int>(q.shape[1]); }
  [[nodiscard]] int k_len() const { return static_cast<int>(k.shape[1]); }
  [[nodiscard]] int heads() const { return static_cast<int>(q.shape[2]); }
  [[nodiscard]] int kv_heads() const { return static_cast<int>(k.shape[2]); }
  [[nodiscard]] int qk_dim() const { return static_cast<int>(q.shape[3]); }
  [[nodiscard]] int v_dim() const { return static_cast<int>(v.shape[3]); }
  [[nodiscard]] int sequences() const {
    return packing ? static_cast<int>(packing->cu_seqlens_q.shape[0]) - 1 : batch();
  }
  /// The host does not know how packed rows are shared out. Rounded up, and at least 1.
  [[nodiscard]] int mean_length(int rows) const {
    return max_of(ceil_div(rows, packing ? max_of(sequences(), 1) : 1), 1);
  }
  [[nodiscard]] int mean_q_len() const { return mean_length(q_len()); }
  [[nodiscard]] int mean_k_len() const { return mean_length(k_len()); }
  [[nodiscard]] bool selects() const {
    return !regular_keys_only &&
           std::ranges::count(mask, Mask::Node::Kind::kSelected, &Mask::Node::kind) > 0;
  }
  /// Whether each value is the start of its key, in the same memory.
  [[nodiscard]] bool has_values_in_keys() const { return starts_rows_of(v, k); }
};

struct ForwardArrays {
  TensorView out;                     ///< [batch, seq, heads, v_dim]
  OptionalTensor lse{}, max_logit{};  ///< [batch, seq, heads]
  /// [batch, seq, heads, 2]: the LseTerms of at least the rows whose lse is huge.
  OptionalTensor lse_terms{};
  /// GPU only: a flag on the device. If it is 0 when the kernels start, they do nothing.
  const int* only_if = nullptr;

  /// The results that hold one number for each query, which is -inf if it sees no key.
  static constexpr std::array kRowResults{&ForwardArrays::lse, &ForwardArrays::max_logit};
};

struct BackwardArrays {
  TensorView out, lse, d_out;
  OptionalTensor lse_terms, d_lse;
  /// GPU only: whether `lse` comes from scores that rounded otherwise than those of `lse_terms`.
  bool lse_rounds_otherwise = false;
  TensorView dq, dk, dv;
  OptionalTensor d_bias, d_sinks;  ///< normalised as `bias` and `sinks` are

  /// Whether dv is the start of dk's rows, which then get the sum of both.
  [[nodiscard]] bool adds_dv_to_dk() const { return starts_rows_of(dv, dk); }
};

}  // namespace attnkit
