// The forward's loop for keys that come row by row. A block keeps the rows of one KV head, each a
// query head of some token, while keys pass by: through a ring of stages (`advance`), where warps
// that the rows leave free only load, or through one (`alternate`).
#pragma once

#include "cuda/portable/cache/kernels.h"
#include "cuda/portable/cache/key_rows.cuh"
#include "cuda/portable/tile/slices.cuh"
#include "cuda/ptx/l2_policy.cuh"
#include "cuda/runtime/element_types.cuh"
#include "cuda/softmax/online.cuh"

namespace attnkit::gpu::portable {

template <class Element, RowsTuning kTuning>
class RowsLoop {
  static constexpr int kSlices = kTuning.slices, kStages = kTuning.stages;
  static constexpr int kDepth = kTuning.dim / kSlices, kColumns = kTuning.v_dim / kSlices;
  static constexpr int kWarpRows = kTuning.warp_rows, kParts = kWarpRows / kRowsPerWarp;

  static constexpr bool kHasValues = !kTuning.has_values_in_keys;
  static constexpr bool kMayBeScaled = !kHasValues && std::is_same_v<Element, __nv_bfloat16>;

  using Queries = RegisterTile<Element, kWarpRows, kDepth>;

  /// A warp's queries in shared memory, in the order of its registers.
  struct QueryImage {
    uint4 blocks[kParts][kDepth / 16][kWarpSize];

    ATTNKIT_DEVICE LeftBlock<Element> left(int row, int column) const {
      const uint4 words = blocks[row / 16][column / 16][lane_index()];
      return {{words.x, words.y, words.z, words.w}};
    }
  };

 public:
  static constexpr int kKeys = kTuning.keys, kThreads = kTuning.warps * kWarpSize;
  static constexpr int kBlocks = kTuning.blocks_per_multiprocessor;

  static constexpr int kStepsPerLookup = kDecodeKeys / kKeys;

  using Scores = Sums<kWarpRows, kKeys>;

  struct Shared {
    KeyTile<Element, kKeys, kTuning.dim, kThreads, kMayBeScaled> k[kStages];
    [[no_unique_address]] Maybe<kHasValues,
                                KeyTile<Element, kKeys, kTuning.v_dim, kThreads>[kStages]>
        v;
    [[no_unique_address]] Maybe<!kTuning.holds_queries(), QueryImage[kTuning.warps]> q;
    [[no_unique_address]] Maybe<(kSlices > 1), SliceAdder<kTuning.warps, kSlices, kKeys, 1>> slices;
    RowAddresses addresses[2];  ///< one is read while the other is written
    int tags[kStages];
  };

  /// For so many `rows`, whose logits are `scale` times what `advance` is left with as scores.
  /// `policy` is for L2, and counts if the tuning streams.
  ATTNKIT_DEVICE RowsLoop(Shared& shared, const Rows& k, const Rows& v, Stored stored, int rows,
                          float scale, std::uint64_t policy = 0)
      : shared_(shared),
        k_(k),
        v_(v),
        stored_(stored),
        has_rows_(first_row() < rows),
        policy_(policy),
        softmax_{OnlineSoftmax(scale), OnlineSoftmax(scale)} {}

  ATTNKIT_DEVICE int first_row() const { return warp_ / kSlices * kWarpRows; }

  /// `row_at(row)` gives the address of a row of the block, or null.
  template <class RowAt>
  ATTNKIT_DEVICE void load_queries(int columns, RowAt row_at) {
    if (!has_rows_ && kStages > 1) return;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int row = first_row() + part * kRowsPerWarp + thread_row();
      const Element* rows[] = {row_at(row), row_at(row + 8)};
#pragma unroll
      for (int depth = 0; depth < kDepth; depth += 16) {
        const auto word = [&](int half, int right) -> std::uint32_t {
          const int column = first_depth() + column_at(depth) + right + thread_column();
          if (rows[half] == nullptr || column >= columns) return 0;
          return __ldg(reinterpret_cast<const std::uint32_t*>(rows[half] + column));
        };
        if constexpr (kTuning.holds_queries()) {
          q_.blocks[part][depth / 16] = {{word(0, 0), word(1, 0), word(0, 8), word(1, 8)}};
        } else {
          shared_.q[warp_].blocks[part][depth / 16][lane_index()] = {word(0, 0), word(1, 0),
                                                                     word(0, 8), word(1, 8)};
        }
      }
    }
  }

  /// Names the rows of the next `kStepsPerLookup` steps: see `RowAddresses::set`.
  template <class Offset>
  ATTNKIT_DEVICE void name_rows(bool exists, Offset offset) {
    lookup_ ^= 1;
    shared_.addresses[lookup_].set(k_, v_, stored_, exists, offset);
  }

  /// Starts to load one `step` of those if there are `more`, and takes the step that is due. For
  /// that one, `modify(scores, tag)` is called with the `tag` that came with its rows.
  template <class Modify>
  ATTNKIT_DEVICE void advance(bool more, int step, int tag, Modify modify) {
    const int free = due_;
    due_ = due_ + 1 < kStages ? due_ + 1 : 0;
    on_their_way_ = on_their_way_ << 1 | more;
    const bool is_due = (on_their_way_ >> (kStages - 1) & 1) != 0;
    await_tiles<kStages - 2>([&] {
      if (is_due) widen<true, kHasValues>();
    });
    if (more) {
      load<true, kHasValues>(free, step);
      if (threadIdx.x == 0) shared_.tags[free] = tag;
    }
    if (!is_due || !has_rows_) return;
    Scores scores = multiply();
    modify(scores, shared_.tags[due_]);
    mix(scores);
  }

  /// With one stage, the values load while the keys are multiplied, and the next keys while the
  /// values are. `name(tile)` calls `name_rows`, and `modify(scores, tile)` is as above.
  template <class Name, class Modify>
  ATTNKIT_DEVICE void alternate(Range tiles, Name name, Modify modify) {
    static_assert(kStages == 1 && kStepsPerLookup == 1);
    if (tiles.size() == 0) return;
    name(tiles.begin);
    __syncthreads();
    load<true, false>(0, 0);
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      await_tiles([&] { widen<true, false>(); });
      load<false, true>(0, 0);
      name(tile + 1);
      Scores scores = multiply();
      modify(scores, tile);
      await_tiles([&] { widen<false, true>(); });
      if (tile + 1 < tiles.end) load<true, false>(0, 0);
      mix(scores);
    }
  }

  ATTNKIT_DEVICE bool is_busy() const { return (on_their_way_ & low_bits(kStages - 1)) != 0; }

  /// Calls `write(out, softmax, first row, first column)` for each 16 of the warp's rows.
  template <class Write>
  ATTNKIT_DEVICE void finish(Write write) {
    if (!has_rows_) return;
    out_.for_each_part([&](Accumulator<kColumns>& out, int part) {
      write(out, softmax_[part], first_row() + part * kRowsPerWarp, first_column());
    });
  }

 private:
  /// A slice of the keys is the same few columns of each panel, as 576 has no whole panels for
  /// each.
  static constexpr int kSliceOfPanel = 64 / kSlices;

  ATTNKIT_DEVICE int first_depth() const { return warp_ % kSlices * kSliceOfPanel; }
  ATTNKIT_DEVICE int first_column() const { return warp_ % kSlices * kColumns; }
  ATTNKIT_DEVICE static int column_at(int depth) {
    return depth / kSliceOfPanel * 64 + depth % kSliceOfPanel;
  }

  struct KeySlice : TileView<Element, kKeys> {
    ATTNKIT_DEVICE void read_rows(RightBlock<Element> (&blocks)[2], int row, int depth) const {
      TileView<Element, kKeys>::read_rows(blocks, row, column_at(depth));
    }
  };

  /// Calls `visit(tile, 0 for keys or 1 for values)`.
  template <bool kOfKeys, bool kOfValues, class Visit>
  ATTNKIT_DEVICE void for_each_tile(int stage, Visit visit) const {
    if constexpr (kOfKeys) visit(shared_.k[stage], 0);
    if constexpr (kOfValues) visit(shared_.v[stage], 1);
  }

  template <bool kOfKeys, bool kOfValues>
  ATTNKIT_DEVICE void load(int stage, int step) const {
    const auto rows = [&](int side) { return shared_.addresses[lookup_].of[side] + step * kKeys; };
    const auto columns = [&](int side) { return side == 0 ? k_.columns : v_.columns; };
    const auto copy = [&](uint4* to, const char* from, bool copies) {
      if (!kTuning.streams) return cp_async_or_zfill(to, from, copies);
      cp_async_with_policy(__cvta_generic_to_shared(to), from, copies, policy_);
    };
    if (stored_ == Stored::kLikeQueries) {
      for_each_tile<kOfKeys, kOfValues>(
          stage, [&](auto& tile, int side) { tile.load(rows(side), columns(side), copy); });
    } else {
      for_each_tile<kOfKeys, kOfValues>(stage, [&](auto& tile, int side) {
        tile.load_fp8(rows(side), columns(side), stored_, copy);
      });
    }
  }

  template <bool kOfKeys, bool kOfValues>
  ATTNKIT_DEVICE void widen() const {
    if (stored_ == Stored::kLikeQueries) return;
    for_each_tile<kOfKeys, kOfValues>(due_, [&](auto& tile, int) { tile.widen(stored_); });
  }

  ATTNKIT_DEVICE Scores multiply() const {
    Scores scores{};
    const KeySlice keys{shared_.k[due_].view(0, first_depth())};
    if constexpr (kTuning.holds_queries()) {
      add_product_with_rows<kDepth>(scores, q_, keys);  // S = Q Kᵀ
    } else {
      add_product_with_rows<kDepth>(scores, shared_.q[warp_], keys);
    }
    if constexpr (kSlices > 1) shared_.slices.add_up(warp_, scores);
    return scores;
  }

  ATTNKIT_DEVICE void mix(Scores& scores) {
    scores.for_each_part([&](auto& part, int index) {
      const PerRow rescale = softmax_[index].absorb(part);
      if constexpr (kKeys < 32) {
        rescale_if_needed(out_.parts[index], rescale);
      } else {
        out_.parts[index] *= rescale;
      }
    });
    const auto weights = as_left_side<Element>(scores);
    if constexpr (kHasValues) {
      add_product<kKeys>(out_, weights, shared_.v[due_].view(0, first_column()));  // O += P V
    } else {
      add_product<kKeys>(out_, weights, shared_.k[due_].view(0, first_column()));
    }
  }

  Shared& shared_;
  const Rows &k_, &v_;
  Stored stored_;
  const int warp_ = uniform(threadIdx.x / kWarpSize);
  bool has_rows_;
  std::uint64_t policy_;
  int due_ = 0, lookup_ = 0;
  unsigned on_their_way_ = 0;  // bit n: rows came n steps ago
  OnlineSoftmax softmax_[2];
  Queries q_;
  Sums<kWarpRows, kColumns> out_{};
};

/// Calls `use.operator()<Element, kTuning>()` with the tuning that `kTuningFor` gives these arrays.
template <auto kTuningFor, class Use>
void with_rows_tuning(DType dtype, const TensorView& k, const TensorView& v, Use use) {
  const int dim = row_dim(k.shape[3], v.shape[3]);
  with_16_bit_element(dtype, [&]<class Element>(Element) {
    if (dim == kWideKeyDim && starts_rows_of(v, k)) {
      return use.template operator()<Element, kTuningFor(kWideKeyDim, true)>();
    }
    with_constant<64, 128, 256, kWideKeyDim>(dim, [&](auto padded) {
      use.template operator()<Element, kTuningFor(decltype(padded)::value, false)>();
    });
  });
}

}  // namespace attnkit::gpu::portable
