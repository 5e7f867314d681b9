// Every tuning choice of the Hopper kernels, with its reason.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <utility>

#include "cuda/decode/schedule.h"
#include "cuda/schedule/workload.h"

namespace attnkit::gpu::sm90 {

/// Work is claimed this many steps before the loads run out: early enough to hide the kept tile's
/// trip from memory, and late enough that it still goes to whichever block is free first.
inline constexpr int kClaimAheadSteps = 2;

/// The head dims that a kernel computes with. The loads pad narrower rows with zeros.
struct HeadDims {
  int qk, v;

  bool operator==(const HeadDims&) const = default;
};

/// Of the forward and the backward. 192/128 is latent attention's.
inline constexpr auto kHeadDims = std::to_array<HeadDims>(
    {{32, 32}, {64, 64}, {96, 96}, {128, 128}, {192, 128}, {192, 192}, {256, 256}});

inline constexpr int kWidestDim = 256;

/// A warp's rows.
inline constexpr int kSlabRows = 16;

/// The narrowest that hold a problem.
inline HeadDims kernel_dims(const AttentionProblem& problem) {
  return *std::ranges::find_if(kHeadDims, [&](HeadDims dims) {
    return dims.qk >= problem.qk_dim() && dims.v >= problem.v_dim();
  });
}

/// The features that get kernels of their own, at the head dims where models use them.
struct Variant {
  Features features;
  int narrowest, widest;
};

inline constexpr auto kVariants = std::to_array<Variant>({
    {Features::kPlain, 32, 256},
    {Features::kMasked, 32, 256},
    {Features::kSoftcap, 128, 128},
    {Features::kSoftcap, 256, 256},
    {Features::kAlibi, 64, 128},
    {Features::kDropout, 32, 128},
    {Features::kKeyBias, 32, 128},
    {Features::kBias, 32, 128},
    {Features::kSoftcap | Features::kMasked, 128, 128},
    {Features::kSoftcap | Features::kMasked, 256, 256},
    {Features::kDropout | Features::kMasked, 32, 128},
    {Features::kDropout | Features::kKeyBias, 64, 64},
    {Features::kDropout | Features::kBias, 64, 64},
});

/// What the kernel that takes a call with these features is compiled for.
constexpr Features variant_for(HeadDims dims, Features features) {
  const bool exists = std::ranges::any_of(kVariants, [&](const Variant& variant) {
    return variant.features == features && variant.narrowest <= dims.qk &&
           dims.qk <= variant.widest;
  });
  return exists ? features : Features::kGeneral;
}

inline Features variant_for(const AttentionProblem& problem) {
  return variant_for(kernel_dims(problem), features_of(problem));
}

/// Calls `use` with that as an integral_constant.
template <HeadDims kDims, std::size_t kAt = 0>
void with_variant(Features features, auto use) {
  constexpr Features kOwn =
      kAt < kVariants.size() ? variant_for(kDims, kVariants[kAt].features) : Features::kGeneral;
  if constexpr (kAt < kVariants.size()) {
    if (features != kOwn) return with_variant<kDims, kAt + 1>(features, use);
  }
  use(std::integral_constant<Features, kOwn>{});
}

/// Wider heads leave a bias no room in shared memory, and read it score by score.
constexpr bool stages_bias(HeadDims dims, Features features) {
  return dims.qk <= 128 && has_any(features, Features::kKeyBias | Features::kBias);
}

/// The kernels on a cache take whole panels: 64, 128, 192/128 or 256.
constexpr HeadDims cache_dims(int dim) { return {dim, dim == 192 ? 128 : dim}; }

inline int cache_dim(const AttentionProblem& problem) {
  const HeadDims dims = kernel_dims(problem);
  return dims.v == 192 ? kWidestDim : round_up(dims.qk, 64);
}

/// The decode kernels' keys and values are equally wide.
constexpr int decode_dim(int dim) { return dim == 192 ? kWidestDim : dim; }

struct ForwardTuning {
  int consumers;  ///< warpgroups, of 64 queries each
  int keys;       ///< per step
  int stages = 2;
  int registers = 240;  ///< for each consumer thread; the producers get the rest
  /// Consumers take turns at the tensor cores, so that one's softmax meets another's products.
  bool ping_pong = true;
  /// The output is rescaled while the next scores' product runs, and not as the softmax ends.
  bool defers_rescale = true;
  int query_stages = 2;
  /// There is room to pass the output to TMA.
  bool stages_output = true;
  int value_products = 1;  ///< each makes an equal share of the output's columns

  [[nodiscard]] constexpr int queries() const { return 64 * consumers; }
};

constexpr ForwardTuning forward_tuning(HeadDims dims, Features features) {
  const bool banded = !has_any(features, Features::kMasked);
  const bool bias_tiles = has_any(features, Features::kBias);
  // The softmax takes as long as the products, so a third consumer pays if its registers suffice.
  if (dims.qk <= 64 && banded && !bias_tiles) {
    return {.consumers = 3, .keys = 128, .stages = 3, .registers = 160};
  }
  // When the producers run out of registers, ptxas spills the consumers' too.
  if (dims.qk <= 64) return {.consumers = 2, .keys = 128, .stages = 3, .registers = 232};
  if (dims.qk == 96 && features == Features::kPlain) {
    return {.consumers = 3, .keys = 96, .registers = 160, .stages_output = false};
  }
  // A softcap keeps the special function units too busy for turns to help.
  if (dims.qk <= 128 && !bias_tiles) {
    return {.consumers = 2, .keys = 128, .ping_pong = features != Features::kSoftcap};
  }
  // Wider heads, or tiles of a bias, take the memory of the next queries and of the output.
  if (dims.v <= 192) {
    const int keys = dims.v <= 128 ? 128 : banded ? 96 : 64;
    return {.consumers = 2, .keys = keys, .query_stages = 1, .stages_output = false};
  }
  // 80 keys fill shared memory, but a plan needs whole cells. The other consumer's products
  // hide the softmax with no help.
  return {.consumers = 2,
          .keys = banded ? 80 : 64,
          .ping_pong = false,
          .defers_rescale = false,
          .query_stages = 1,
          .stages_output = false};
}

/// The forward on a cache. Its producers walk the mask and look up pages, and need more registers.
/// An fp8 cache takes another warpgroup to widen it, and the next queries' memory for its tiles.
constexpr ForwardTuning prefill_tuning(int dim, bool fp8, bool modified) {
  if (dim == 64 && !fp8 && !modified) return forward_tuning(cache_dims(dim), Features::kPlain);
  ForwardTuning tuning = forward_tuning(cache_dims(dim), Features::kMasked);
  tuning.registers = fp8 ? (dim == 256 ? 216 : 208) : 224;
  if (fp8 && dim > 64) tuning.query_stages = 1;
  // No instruction may take more registers than a thread has at launch, which is then 128.
  tuning.value_products = fp8 && dim == 256 ? 2 : 1;
  return tuning;
}

inline constexpr int kWideningRegisters = 40;

/// At head dim 192 there is no room for fp8 tiles.
constexpr int prefill_dim(int dim, bool fp8) { return fp8 ? decode_dim(dim) : dim; }

inline int prefill_dim(const AttentionProblem& problem) {
  return prefill_dim(cache_dim(problem), problem.k.dtype == DType::kFloat8E4M3);
}

inline bool is_modified_prefill(const AttentionProblem& problem) {
  return features_of(problem) != Features::kPlain;
}

inline ForwardTuning prefill_tuning(const AttentionProblem& problem) {
  return prefill_tuning(prefill_dim(problem), problem.k.dtype == DType::kFloat8E4M3,
                        is_modified_prefill(problem));
}

/// Up to so many rows of a KV head, the decode kernel still computes as fast as memory delivers.
inline constexpr int kMostDecodedRows = 64;

/// In a batch-invariant call a sequence's own length picks its kernel, and only decoding cuts keys.
inline int most_invariant_decoded_tokens(const AttentionProblem& problem) {
  return max_of(kMostDecodedRows * problem.kv_heads() / max_of(problem.heads(), 1),
                int{DecodeSchedule::kMaxFixedTokens});
}

/// Two consumers keep 64 rows each, unless they split the gradients.
inline constexpr int kBackwardKeptRows = 128;

/// Which gradients a pass of the backward makes.
enum class Pass : std::uint8_t { kAll, kQueries, kKeys, kValues, kKeysAndValues };

struct BackwardTuning {
  int passing_rows = 64;  ///< per step
  bool fused = true;      ///< or else dq has a pass of its own, before that of dk and dv
  /// One consumer makes dv and the other dk, of the same keys.
  bool splits = false;
  /// A step reads its queries' lse before it starts the products, which leave shared memory no time
  /// for other reads.
  bool holds_lse = true;
  /// So many columns of scores become gradients at a time.
  int part_columns = passing_rows;

  [[nodiscard]] constexpr int kept_rows(Axis axis) const {
    return splits && axis == Axis::kKeys ? kBackwardKeptRows / 2 : kBackwardKeptRows;
  }
};

constexpr BackwardTuning backward_tuning(HeadDims dims, Features features) {
  const bool general = features == Features::kGeneral;
  // No registers are left for all of a softcap's derivatives, or of dropout's draws.
  const bool in_parts = has_any(features, Features::kSoftcap | Features::kDropout);
  const int part_columns = in_parts ? 32 : 64;
  // S and dP take the registers that dk and dv leave, and at 64 there are none for 128 of lse.
  if (dims.qk <= 64 && !general) {
    return {.passing_rows = 128, .holds_lse = false, .part_columns = part_columns};
  }
  if (dims.qk <= 128) return {.holds_lse = !in_parts, .part_columns = part_columns};
  // Registers just hold dk and dv, but no share of dq and no modifiers beside them.
  if (dims.v == 128 && !general) return {.fused = false, .holds_lse = false, .part_columns = 32};
  // A consumer's registers hold one gradient. Seven products in place of five still beat a fused
  // pass, as L2 could not take its additions to dq any faster.
  return {.fused = false, .splits = true, .holds_lse = !in_parts, .part_columns = part_columns};
}

struct DecodeTuning {
  int blocks_per_multiprocessor;  ///< at most
  int stages;
};

/// About 64 KB on their way to each multiprocessor cover the memory's latency. More only queue up,
/// push other data out of L2 and make the blocks finish further apart.
constexpr DecodeTuning decode_tuning(int dim, bool fp8) {
  return {.blocks_per_multiprocessor = dim == 256 ? 1 : 2, .stages = fp8 && dim == 64 ? 4 : 2};
}

/// With more arithmetic for each byte, or with pages to look up, a second block computes while the
/// first waits.
constexpr int decode_blocks_per_multiprocessor(int dim, bool fp8, int rows, bool waits_for_pages) {
  const bool one_suffices = !fp8 && dim >= 128 && rows <= 32 && !waits_for_pages;
  return one_suffices ? 1 : decode_tuning(dim, fp8).blocks_per_multiprocessor;
}

/// A warp takes about 50 cycles to start TMA, so shorter runs of a cache's rows are gathered
/// instead.
inline constexpr int kShortestRun = 8;

/// The rows of one TMA copy, which divide both a tile and a page; 0 if rows are gathered.
inline int run_length_for(const CacheIndex& cache, int tile_rows) {
  const int run = cache.table.data != nullptr ? std::gcd(cache.page_size, tile_rows) : tile_rows;
  return run >= kShortestRun ? run : 0;
}

/// Two warpgroups hold the state of a scan: 64 value columns each, and at most 128 rows.
inline constexpr int kScanColumns = 128, kWidestScanDim = 128;

/// As many as fit. Gates for each channel add a tile to each stage, and their own sums.
constexpr int scan_stages(int dim, bool channels) {
  return dim == 128 ? (channels ? 2 : 3) : (channels ? 3 : 5);
}

/// The tokens between the backward's snapshots. Longer spans halve their traffic, but the sums of
/// 128 tokens' gates for each channel do not fit beside the tiles.
constexpr int gradient_span(bool channels) { return channels ? 64 : 128; }

}  // namespace attnkit::gpu::sm90
