// A thread's two rows of a decode unit: what they see, and where their results go.
#pragma once

#include "cuda/decode/decode.h"
#include "cuda/softmax/modifiers.cuh"
#include "cuda/softmax/online.cuh"

namespace attnkit::gpu {

/// All that it takes to write the output of a thread's two rows.
template <class Element>
struct OutputRows {
  PerRow normaliser;
  void* rows[2];  ///< null for padding
  int columns;
  bool whole;  ///< or else the rows are a partial result, in fp32

  template <int kColumns>
  ATTNKIT_DEVICE void write(Accumulator<kColumns>& out, int first_column) const {
    out *= normaliser;
    if (whole) {
      const auto row_at = [&](int half) {
        return rows[half] != nullptr ? static_cast<Element*>(rows[half]) + first_column : nullptr;
      };
      return store_rows(narrow<Element>(out), row_at, columns - first_column);
    }
    // A partial result ends at a multiple of 64 columns.
    for_each_pair(out, first_column, columns, [](float even, float odd, float2* at) {
      __stwb(at, {even, odd});
    });
  }

  /// From a baton. Its rows are whole, so no load waits behind a branch.
  template <int kColumns>
  ATTNKIT_DEVICE void read(Accumulator<kColumns>& out, int first_column) const {
    for_each_pair(out, first_column, DecodeBaton::kColumns,
                  [](float& even, float& odd, const float2* at) {
                    const float2 pair = __ldcg(at);
                    even = pair.x, odd = pair.y;
                  });
  }

 private:
  template <int kColumns, class Visit>
  ATTNKIT_DEVICE void for_each_pair(Accumulator<kColumns>& out, int first_column, int end,
                                    Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows[half] == nullptr) continue;
      auto* pairs = static_cast<float2*>(rows[half]) + (first_column + thread_column()) / 2;
#pragma unroll
      for (int column = 0; column < kColumns; column += 8) {
        if (first_column + column / 64 * 64 >= end) break;
        visit(out.at(half, column), out.at(half, column + 1), pairs + column / 2);
      }
    }
  }
};

/// Whole warps call everything here. `kPlain` is for a call that `DecodeParams` calls so.
template <bool kPlain = false>
class DecodeRows {
 public:
  /// The warp holds the unit's rows from `first_row` on.
  ATTNKIT_DEVICE DecodeRows(const DecodeParams& params, const Segment& segment, int first_row)
      : params_(params),
        segment_(segment),
        first_(first_row + thread_row()),
        queries_{params.query_of(unit(), first_), params.query_of(unit(), first_ + 8)} {
    if (!kPlain && params.mask.step_count > 0) return;
    const Band& band = params.mask.band;
    open_ = {band.keys_of(sequence(), sequence().q_len - 1).begin,
             band.keys_of(sequence(), params.query_of(unit(), first_row).token).end};
  }

  /// Null for a row that only pads the unit.
  template <class T>
  ATTNKIT_DEVICE T* row_of(const Rows& array, int half) const {
    return array.at<T>(sequence(), Axis::kQueries, queries_[half].token, queries_[half].head);
  }

  /// For a softmax that scales the products itself, which hidden scores of -inf must survive.
  ATTNKIT_DEVICE OnlineSoftmax scaling_softmax(PerRow factor = {1.0F, 1.0F}) const {
    for (float& scale : factor.of) {
      scale = max_of<float>(scale * scaling().scale, kSmallestUnit);  // keeps a NaN
    }
    return OnlineSoftmax(factor);
  }

  /// What turns the rows' products into logits.
  struct Scaling {
    float scale;
    PerRow slopes{};
  };

  ATTNKIT_DEVICE Scaling scaling() const {
    Scaling result{params_.modifiers.scale * of_head(params_.k_scale)};
    if (const ScoreArray& alibi = params_.modifiers.alibi_slopes;
        !kPlain && alibi.data != nullptr) {
      result.slopes = {alibi.value(sequence().index, queries_[0].head),
                       alibi.value(sequence().index, queries_[1].head)};
    }
    return result;
  }

  template <bool kExact = false, int kKeys>
  ATTNKIT_DEVICE void to_logits(Accumulator<kKeys>& scores, const Scaling& scaling,
                                int first_key) const {
    const float softcap = kPlain ? 0.0F : params_.modifiers.softcap;
    if (softcap != 0.0F) cap<kExact>(scores, scaling.scale, softcap);
    scale_by(scores, softcap != 0.0F ? softcap : scaling.scale);
    if (kPlain || params_.modifiers.alibi_slopes.data == nullptr) return;
    const auto lead = [&](int half) {
      return static_cast<float>(sequence().position(queries_[half].token) - first_key -
                                thread_column());
    };
    const PerRow leads{lead(0), lead(1)};
    scores.for_each([&](float& score, int half, int column) {
      score -= scaling.slopes.of[half] * fabsf(leads.of[half] - static_cast<float>(column));
    });
  }

  /// `first_key` is a multiple of `kKeys`.
  template <bool kBandOnly = kPlain, int kKeys>
  ATTNKIT_DEVICE void hide(Accumulator<kKeys>& scores, int first_key) const {
    constexpr int kWidth = min_of(kKeys, 64);
#pragma unroll
    for (int first = 0; first < kKeys; first += kWidth) {
      hide_in_cell<kBandOnly>(scores.template columns<kWidth>(first), first_key + first);
    }
  }

  /// Adds the values' scale, and the sinks unless the merge will. A faulty sequence gets NaN.
  ATTNKIT_DEVICE OnlineSoftmax::Result conclude(const OnlineSoftmax& softmax,
                                                bool missed_a_page = false) const {
    if (segment_.faulty || missed_a_page) return {{NAN, NAN}, {}, {{NAN, NAN}, {NAN, NAN}}};
    PerRow sinks{-kInfinity, -kInfinity};
    if (!kPlain && params_.sinks.data != nullptr && is_whole()) {
      sinks = {params_.sinks[queries_[0].head], params_.sinks[queries_[1].head]};
    }
    OnlineSoftmax::Result result = softmax.finish(sinks);
    for (float& factor : result.normaliser.of) factor *= of_head(params_.v_scale);
    // The merge compares logits.
    for (int half = 0; half < 2; ++half) result.terms[half].max *= softmax.scale().of[half];
    return result;
  }

  /// Where the rows' output goes: to the caller's array, or to a partial result if the unit was
  /// cut.
  template <class Element>
  ATTNKIT_DEVICE OutputRows<Element> output(PerRow normaliser) const {
    const PartialResults& partials = params_.partials;
    const auto row = [&](int half) -> void* {
      if (is_whole()) return row_of<Element>(params_.out, half);
      return exists(half) ? partials.out + partial_row(half) * partials.width : nullptr;
    };
    return {normaliser,
            {row(0), row(1)},
            is_whole() ? params_.out.columns : partials.width,
            is_whole()};
  }

  template <class Element>
  ATTNKIT_DEVICE OutputRows<Element> in(DecodeBaton& baton) const {
    const auto row = [&](int half) {
      return exists(half) ? baton.out[first_ + 8 * half] : nullptr;
    };
    return {{1.0F, 1.0F}, {row(0), row(1)}, DecodeBaton::kColumns, false};
  }

  ATTNKIT_DEVICE void write_row_results(const OnlineSoftmax::Result& result) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (thread_column() != 0 || !exists(half)) continue;
      if (!is_whole()) {
        params_.partials.lse[partial_row(half)] = result.terms[half];
      } else {
        params_.results.store(result.rows[half], sequence(), queries_[half].token,
                              queries_[half].head);
      }
    }
  }

  /// Writes some columns of the output. The row results go with the first.
  template <class Element, int kColumns>
  ATTNKIT_DEVICE void write(Accumulator<kColumns>& out, const OnlineSoftmax::Result& result,
                            int first_column = 0) const {
    output<Element>(result.normaliser).write(out, first_column);
    if (first_column == 0) write_row_results(result);
  }

 private:
  template <bool kBandOnly, int kKeys>
  ATTNKIT_DEVICE void hide_in_cell(Accumulator<kKeys>& scores, int first_key) const {
    if (open_.begin <= first_key && first_key + kKeys <= open_.end) return;

    // The four lanes of a row each work out one word of one of the two rows.
    constexpr int kWords = Visibility<kKeys>::kWords;
    const auto [token, head] = lane_index() % 2 == 0 ? queries_[0] : queries_[1];
    const int word = first_key / kKeysPerWord + lane_index() / 2 % kWords;
    std::uint32_t own = 0;
    if (token < sequence().q_len) {
      own = kBandOnly ? bits_of(params_.mask.band.keys_of(sequence(), token), word * kKeysPerWord)
                      : params_.mask.bits(sequence(), head, token, word);
    }
    Visibility<kKeys> visible;
#pragma unroll
    for (int lane = 0; lane < 2 * kWords; ++lane) {
      visible.words[lane % 2][lane / 2] = __shfl_sync(kAllLanes, own, lane, kLanesPerRow) >>
                                          (first_key % kKeysPerWord + thread_column());
    }
    visible.apply(scores);
  }

  ATTNKIT_DEVICE bool is_whole() const { return segment_.parts.count == 1; }
  ATTNKIT_DEVICE bool exists(int half) const { return queries_[half].token < sequence().q_len; }
  ATTNKIT_DEVICE std::int64_t partial_row(int half) const {
    const std::int64_t slot = segment_.parts.slot(segment_.part);
    return slot * params_.partials.rows + first_ + 8 * half;
  }
  ATTNKIT_DEVICE const Unit& unit() const { return segment_.parts.unit; }
  ATTNKIT_DEVICE const Sequence& sequence() const { return unit().sequence; }
  ATTNKIT_DEVICE float of_head(const HeadScale& scale) const {
    return kPlain ? scale.factor : scale[unit().kv_head];
  }

  const DecodeParams& params_;
  const Segment& segment_;
  int first_;
  DecodeParams::Query queries_[2];
  Range open_;  // keys that all the warp's rows see
};

/// Calls `visit(segment)` for each of a block's segments. One thread of the block also tells
/// the merge about them.
template <bool kPlain = false, class Visit>
ATTNKIT_DEVICE void for_each_own_segment(const DecodeParams& params, int block,
                                         const DecodeSchedule::Share& share, bool keeps_records,
                                         Visit visit) {
  const DecodeSchedule& schedule = params.schedule;
  UnitParts* records = params.partials.records;
  if (keeps_records && schedule.fixed_parts == 0) {
    records[block].count = records[block + schedule.blocks()].count = 0;
  }
  schedule.for_each_segment<kPlain>(block, share, [&](const Segment& segment) {
    const int record = schedule.record_of(segment);
    if (keeps_records && record >= 0) records[record] = segment.parts;
    visit(segment);
  });
}

}  // namespace attnkit::gpu
