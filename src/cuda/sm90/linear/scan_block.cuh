// What the warpgroups of a scan hand to one another.
#pragma once

#include "cuda/sm90/linear/inverse.cuh"
#include "cuda/sm90/linear/levels.cuh"

namespace attnkit::gpu::sm90 {

/// q and k stay as they are in memory, so beta, a head's decays and their norms all go in here.
struct TokenFactors {
  Factors<> level;               ///< the sum of a head's gates so far, in powers of two
  Factors<> query, left, right;  ///< of the rows of P and of N, and of the columns of both
  Factors<> query_reads, key_reads, writes;  ///< the same three, with the decay to or from a state
  Factors<> outs;                            ///< of the rows of dv
  float kept;                                ///< of the state, over the whole chunk
};

/// A chunk that is flat enough is centred: its q and k are decayed about its middle, so the state
/// decays to there, is read and written, and decays again. In others, q and k read the state as it
/// enters, and k writes it as it leaves.
template <int kDim>
struct ChannelDecays {
  Factors<kDim> first, second;
  bool is_centred;
};

template <class ElementType, int kHeadDim, bool kGatesChannels>
struct ScanBlock {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr bool kChannels = kGatesChannels;
  static constexpr int kStages = scan_stages(kDim, kChannels), kWeightStages = 2;
  static constexpr int kMostConsumers = kScanColumns / kRowsPerGroup;

  using KeyTile = ChunkTile<Element, kDim>;
  using Levels = ChannelLevels<Element, kDim, 8>;
  /// A consumer then has registers for two products at a time.
  static constexpr bool kOverlaps = kDim == 64 || !(kChannels || kNeedsUnits<Element>);

  struct Shared {
    /// Gates for each channel are multiplied into q and k, and k is then another tile when written.
    KeyTile q[kStages], k[kStages];
    Maybe<kChannels, KeyTile[kStages]> written_keys;
    ChunkTile<Element> v[kStages][kMostConsumers];  ///< the output takes their place
    ChunkTile<Element> p[kWeightStages];
    Inverse<Element> x[kWeightStages];
    Maybe<kChannels, Levels> levels;

    alignas(16) typename Inverse<Element>::Scratch scratch[kWarpsPerGroup];
    TokenFactors factors[kStages];
    Maybe<kChannels, ChannelDecays<kDim>[kStages]> decays;
    Factors<> p_units[kWeightStages], p_inverse_units[kWeightStages];
    CommonUnit common_units[kMostConsumers];

    Ring<kStages> keys, values;
    Ring<kStages> factors_ring;  ///< a stage is empty with those of `keys` and `values`
    Ring<kWeightStages> weights;
    Ring<kWeightStages> inverses;  ///< and here with that of `weights`
    Ring<1> gates;

    Piece piece;  ///< here, as the consumers have no registers for it
    Leg leg;
    int columns;         ///< of the whole piece
    float* saved_norms;  ///< of the sequence, if this block saves them

    ATTNKIT_DEVICE void init(Piece own, Leg own_leg, int all_columns, float* norms, int consumers) {
      piece = own, leg = own_leg, columns = all_columns, saved_norms = norms;
      keys.init(1, consumers * kWarpsPerGroup);
      values.init(1, consumers * kWarpsPerGroup);
      factors_ring.init(kChunkTokens / kWarpSize, 1);
      weights.init(kWarpsPerGroup, consumers * kWarpsPerGroup);
      inverses.init(Inverse<Element>::kFinishers, 1);
      gates.init(1, kWarpsPerGroup);
    }

    ATTNKIT_DEVICE KeyTile& writer(int stage) {
      if constexpr (kChannels) {
        return written_keys[stage];
      } else {
        return k[stage];
      }
    }
  };

  const ScanParams& params;
  const linear::ScanPlan& plan;
  Shared& shared;
  const Piece& piece;
  int chunks, first_column, consumers;

  /// The first token of the chunk that the scan takes as its `rank`th.
  ATTNKIT_DEVICE int first_token(int rank) const {
    return piece.tokens.begin + (plan.reverse ? chunks - 1 - rank : rank) * kChunkTokens;
  }

  ATTNKIT_DEVICE int key_head() const { return piece.head / plan.rule.group; }
};

}  // namespace attnkit::gpu::sm90
