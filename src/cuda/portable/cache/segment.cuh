// A block's part of a unit, on a cache of any page size. Decoding and prefill differ only in their
// tiles and in who deals out the segments.
#pragma once

#include "cuda/decode/page_id.cuh"
#include "cuda/decode/rows.cuh"
#include "cuda/decode/unit_sight.cuh"
#include "cuda/portable/cache/rows_loop.cuh"

namespace attnkit::gpu::portable {

/// `kFeatures` is `kGeneral` for any call, `kPlain` for a band, or `kModifiers` for a band with
/// those.
template <class Element, RowsTuning kTuning, int kRows, Features kFeatures>
class SegmentAttention {
 public:
  using Loop = RowsLoop<Element, kTuning>;

  /// The loop has no registers for these.
  struct Shared : Loop::Shared {
    Segment segment;
    bool missed_a_page;
  };

  /// The whole block calls it. A tile with fewer than the unit's `kRows` takes those in rounds.
  ATTNKIT_DEVICE static void run(const DecodeParams& params, Stored stored, Shared& shared,
                                 const Segment& segment, bool keeps_in_l2 = true) {
    __syncthreads();
    if (threadIdx.x == 0) shared.segment = segment, shared.missed_a_page = false;
    __syncthreads();
#pragma unroll 1
    for (int row = 0; row < kRows; row += kTuning.rows()) {
      if (row > 0 && row >= params.rows_from(shared.segment.parts.unit)) break;
      SegmentAttention(params, stored, shared, row, keeps_in_l2).attend();
    }
  }

 private:
  static constexpr bool kMayHaveMask = has_any(kFeatures, Features::kMasked);
  static constexpr int kSteps = Loop::kStepsPerLookup;

  ATTNKIT_DEVICE SegmentAttention(const DecodeParams& params, Stored stored, Shared& shared,
                                  int first_row, bool keeps_in_l2)
      : params_(params),
        schedule_(params.schedule),
        shared_(shared),
        segment_(shared.segment),
        first_row_(first_row),
        loop_(shared, params.k, params.v, stored, params.rows_from(unit()) - first_row,
              unit_of_scores(), l2_policy(keeps_in_l2)) {}

  ATTNKIT_DEVICE void attend() {
    const Range tiles{uniform(segment_.tiles.begin), uniform(segment_.tiles.end)};
    look_up(tiles.begin);
    loop_.load_queries(params_.q.columns, [&](int row) {
      const auto [token, head] = params_.query_of(unit(), first_row_ + row);
      return params_.q.template at<Element>(unit().sequence, Axis::kQueries, token, head);
    });

    const Range open = open_keys();
    const auto modify = [&](typename Loop::Scores& scores, int first) {
      if (first >= open.begin && first + Loop::kKeys <= open.end) [[likely]]
        return;
      scores.for_each_part([&](auto& part, int index) {
        const DecodeRows<> rows(params_, segment_,
                                first_row_ + loop_.first_row() + index * kRowsPerWarp);
        if (is_modified()) rows.to_logits(part, rows.scaling(), first);
        rows.hide<!kMayHaveMask>(part, first);
      });
    };
    if constexpr (kTuning.stages == 1) {
      loop_.alternate(
          tiles, [&](int tile) { name_rows(tile); },
          [&](auto& scores, int tile) { modify(scores, first_key(tile)); });
    } else {
      int first = 0;
#pragma unroll 1
      for (int step = tiles.begin * kSteps; step < tiles.end * kSteps || loop_.is_busy(); ++step) {
        const bool more = step < tiles.end * kSteps;
        const int in_tile = step & (kSteps - 1);
        if (more && in_tile == 0) first = first_key(step / kSteps), name_rows(step / kSteps);
        loop_.advance(more, in_tile, first + in_tile * Loop::kKeys, modify);
      }
    }

    __syncthreads();
    loop_.finish([&](auto& out, const OnlineSoftmax& softmax, int row, int column) {
      const DecodeRows<> rows(params_, segment_, first_row_ + row);
      rows.write<Element>(out, rows.conclude(softmax, shared_.missed_a_page), column);
    });
  }

  ATTNKIT_DEVICE const Unit& unit() const { return segment_.parts.unit; }
  ATTNKIT_DEVICE bool has_mask() const { return kMayHaveMask && params_.mask.step_count > 0; }
  ATTNKIT_DEVICE bool is_modified() const {
    return params_.modifiers.template has<kFeatures>(kModifiers);
  }

  ATTNKIT_DEVICE float unit_of_scores() const {
    const float scale = params_.modifiers.scale * params_.k_scale[unit().kv_head];
    return is_modified() ? 1.0F : max_of<float>(scale, kSmallestUnit);  // keeps a NaN
  }

  ATTNKIT_DEVICE int first_key(int tile) const {
    return schedule_.first_key<!kMayHaveMask>(segment_, tile);
  }

  /// Those whose scores no row of the unit hides or modifies.
  ATTNKIT_DEVICE Range open_keys() const {
    const Range tokens = schedule_.tokens_of(unit(), kRows);
    if (has_mask() || is_modified() || tokens.size() == 0) return {};
    return {uniform(schedule_.band.keys_of(unit().sequence, tokens.end - 1).begin),
            uniform(schedule_.band.keys_of(unit().sequence, tokens.begin).end)};
  }

  /// Asks for the page of the thread's key. Keys that no row sees are not read, as their slots and
  /// table entries may hold anything.
  ATTNKIT_DEVICE void look_up(int tile) {
    row_in_page_ = -1;
    if (tile >= segment_.tiles.end) return;
    const int key = first_key(tile) + RowAddresses::own_key();
    bool seen = segment_.keys.contains(key);
    if (has_mask()) [[unlikely]] {
      seen = (UnitSight(params_, unit(), kRows).bits(key / kKeysPerWord) >> key % kKeysPerWord &
              1) != 0;
    }
    if (!seen) return;
    row_in_page_ = key % schedule_.page_size;
    page_ = PageId(schedule_.cache, unit().sequence.index, key / schedule_.page_size);
  }

  /// Of the tile that was looked up. The next one's pages are asked for at once.
  ATTNKIT_DEVICE void name_rows(int tile) {
    const int page = page_.checked(schedule_.cache);
    if (row_in_page_ >= 0 && page < 0) shared_.missed_a_page = true;
    loop_.name_rows((row_in_page_ | page) >= 0, [&](const Rows& array) {
      return static_cast<unsigned>(page) * array.batch_stride +
             static_cast<unsigned>(row_in_page_) * array.row_stride +
             static_cast<unsigned>(unit().kv_head) * array.head_stride;
    });
    look_up(tile + 1);
  }

  const DecodeParams& params_;
  const DecodeSchedule& schedule_;
  Shared& shared_;
  const Segment& segment_;
  int first_row_;
  Loop loop_;
  int row_in_page_;  // negative for a key that is not seen
  PageId page_;
};

inline Stored stored_as(const TensorView& k) {
  return k.dtype == DType::kFloat8E4M3 ? Stored::kFp8 : Stored::kLikeQueries;
}

}  // namespace attnkit::gpu::portable
