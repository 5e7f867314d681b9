// The consumers' side of a backward pass of 64 kept rows, whatever fills its stages. With queries
// kept, which swap with the keys in the other pass, as do dO and V:
//
//   first consumer     S = Q Kᵀ      P, and dS = P (dP - delta)     dQ[even parts] += dS K
//   second consumer    dP = dO Vᵀ                                   dQ[odd parts] += dS K
//
// Each thread hands dP to its twin in the other warpgroup, and gets dS back. Shared memory has room
// for one tile of K, so each part of its columns is refilled as soon as its product is done. V
// streams through a ring of panels, for which some of dO moves into registers.
#pragma once

#include "cuda/decode/rows.cuh"
#include "cuda/sm90/wide/frame.cuh"
#include "cuda/softmax/gradient.cuh"

namespace attnkit::gpu::sm90 {

/// Tiles that are `kGathered` arrive by cp.async, and nobody has fenced them for the tensor cores.
template <class Element, Dims kDims, bool kGathered>
class GradientLoop {
  static constexpr bool kLatents = kDims == Dims::kLatents;
  static constexpr int kDim = key_dim(kDims), kValueDim = value_dim(kDims);
  static constexpr int kPart = min_of(kValueDim / 2, 128), kParts = kValueDim / kPart;
  static constexpr int kRope = kDim - kValueDim;  ///< a last part, of the first consumer
  static constexpr int kHeld = kDims == Dims::k512 ? 192 : kDims == Dims::k576 ? 128 : 0;
  static constexpr int kVoStages = kLatents ? 1 : kDims == Dims::k576 ? 2 : 5;

  using Panel = WideTile<Element, kPanelColumns>;
  using Operand16 = RegisterOperand<Element, kWideRows>;

  enum Barrier : int { kHasDp, kHasDs };

 public:
  static constexpr int kLoaders = 3, kWarpsThatFollowSteps = 2 * kWarpsPerGroup;

  static constexpr WideRegisters kRegisters = kDim <= 256           ? WideRegisters{104, 200, 200}
                                              : kDims == Dims::k512 ? WideRegisters{40, 224, 240}
                                              : kDims == Dims::k576 ? WideRegisters{40, 240, 224}
                                                                    : WideRegisters{56, 240, 208};

  using Scores = Accumulator<kWideRows>;

  struct Tiles {
    WideTile<Element, kDim> kept_qk, passing_qk;
    /// The rest of the kept tile, and then the ring of passing panels, which latents do without.
    WideTile<Element, kValueDim - kHeld + (kLatents ? 0 : kVoStages * kPanelColumns)> vo;
    float4 exchange[Scores::kSize / 4][kThreadsPerGroup];
  };

  struct Stages : Tiles {
    Ring<1> kept[2], parts[kParts + 1];
    Ring<kVoStages> vo_ring;

    /// The `sharers` of a cluster fill each other's passing stages.
    ATTNKIT_DEVICE void init(int sharers) {
      for (auto& ring : kept) ring.init(1, kWarpsPerGroup);
      for (auto& ring : parts) ring.init(1, kWarpsPerGroup * sharers);
      vo_ring.init(1, kWarpsPerGroup * sharers);
    }

    ATTNKIT_DEVICE Panel& vo_stage(int stage) {
      return this->vo.template part<kPanelColumns>(kValueDim - kHeld + stage * kPanelColumns);
    }
  };

  /// As `WideLoop::with_feed`. Two loaders take the parts of a consumer each, and its kept tile.
  template <class Use>
  ATTNKIT_DEVICE static void with_feed(Stages& stages, int loader, Use use) {
    if (loader < 2) {
      RingWriter kept(stages.kept[loader]);
      std::uint32_t parity = 1;
      use([&](Stay stay, auto load) {
        if (stay == Stay::kKept) {
          kept.acquire();
          const int first = loader == kQk ? 0 : kHeld, end = loader == kQk ? kDim : kValueDim;
          Panel* panel = loader == kQk ? &stages.kept_qk.template part<kPanelColumns>(0)
                                       : &stages.vo.template part<kPanelColumns>(0);
#pragma unroll 1
          for (int column = first; column < end; column += kPanelColumns) {
            load(static_cast<Operand>(loader), *panel++, column, kept.barrier());
          }
          return kept.publish();
        }
        const auto fill = [&](int part, auto& tile) {
          stages.parts[part].empty[0].wait(parity);
          load(kQk, tile, part * kPart, stages.parts[part].full[0]);
          stages.parts[part].full[0].arrive();
        };
#pragma unroll 1
        for (int part = loader; part < kParts; part += 2) {
          fill(part, stages.passing_qk.template part<kPart>(part * kPart));
        }
        if constexpr (kRope > 0) {
          if (loader == 0) fill(kParts, stages.passing_qk.template part<kRope>(kValueDim));
        }
        parity ^= 1;
      });
    } else {
      RingWriter ring(stages.vo_ring);
      use([&](Stay stay, auto load) {
        const int end = stay == Stay::kKept ? kHeld : kLatents ? 0 : kValueDim;
#pragma unroll 1
        for (int column = 0; column < end; column += kPanelColumns) {
          Panel& panel = stages.vo_stage(ring.acquire());
          load(kVo, panel, column, ring.barrier());
          ring.publish();
        }
      });
    }
  }

  template <int kGroup>
  class Consumer {
   public:
    ATTNKIT_DEVICE Consumer(Stages& stages, int warp, int sharers)
        : stages_(stages),
          first_row_(warp * kRowsPerWarp),
          sharers_(sharers),
          kept_(stages.kept[kGroup]),
          vo_(stages.vo_ring),
          used_vo_(stages.vo_ring) {}

    /// Does one work. `next()` says what there is to know of a step, such as whether it is the
    /// `last`. The first consumer calls `reveal(scores, step)`, which hides what it must and
    /// returns the scores' statistics. Both then call `done(tile, step)`, with P or with dS. At the
    /// end, `conclude()` gives OutputRows.
    template <class Next, class Reveal, class Done, class Conclude>
    ATTNKIT_DEVICE void run(bool has_steps, float scale, Next next, Reveal reveal, Done done,
                            Conclude conclude) {
      Accumulator<kPart> sums[kParts / 2] = {};
      Accumulator<kPanelColumns> rope_sums{};
      if (has_steps) {
        Held held = take_kept();
        for (bool last = false; !last; parity_ ^= 1) {
          const auto step = next();
          last = step.last;
          Operand16 ds, p;
          if constexpr (kGroup == 0) {
            Scores weights;
            multiply<kDim>(weights, stages_.kept_qk);  // S = Q Kᵀ
            const auto statistics = reveal(weights, step);
            to_weights(weights, scale, statistics);  // P = exp(S - lse)
            ds = trade_for_gradients(weights, statistics);
            p = narrow<Element>(weights);
          } else {
            ds = make_and_trade(held);
          }

          // dQ += dS K
#pragma unroll
          for (int at = 0; at < kParts / 2; ++at) {
            wgmma_add(sums[at], ds, stages_.passing_qk.template columns<kPart>(column_of(at)));
          }
          if constexpr (kHasRope) {
            wgmma_add(rope_sums, ds, stages_.passing_qk.template columns<kRope>(kValueDim));
          }
          if (last) kept_.release();
          if constexpr (kParts == 4) {
            wgmma_wait<1 + kHasRope>(sums[0]);
            release(kGroup);
          }
          wgmma_wait<kHasRope>(sums[kParts / 2 - 1]);
          release(kParts - 2 + kGroup);
          if constexpr (kHasRope) {
            wgmma_wait<0>(rope_sums);
            release(kParts);
          }
          done(kGroup == 0 ? p : ds, step);
        }
      }
      const OutputRows<Element> output = conclude();
#pragma unroll
      for (int at = 0; at < kParts / 2; ++at) output.write(sums[at], column_of(at));
      if constexpr (kHasRope) output.write(rope_sums, kValueDim);
    }

   private:
    static constexpr bool kHasRope = kGroup == 0 && kRope > 0;

    using Held = RegisterOperand<Element, max_of(kHeld, 16)>;

    ATTNKIT_DEVICE static constexpr int column_of(int own_part) {
      return (2 * own_part + kGroup) * kPart;
    }

    ATTNKIT_DEVICE static void fence_gathered() {
      if constexpr (kGathered) fence_proxy_async();
    }

    ATTNKIT_DEVICE void release(int part) {
      stages_.parts[part].empty[0].arrive_in_cluster(sharers_);
    }

    /// Racecheck does not see that an arrival orders the trade.
    ATTNKIT_DEVICE static void announce(Barrier barrier) {
      if constexpr (kForRacecheck) return named_barrier_sync(barrier, 2 * kThreadsPerGroup);
      named_barrier_arrive(barrier, 2 * kThreadsPerGroup);
    }

    ATTNKIT_DEVICE float4& exchanged(int at) {
      return stages_.exchange[at][threadIdx.x % kThreadsPerGroup];
    }

    ATTNKIT_DEVICE Held take_kept() {
      Held held{};
      if constexpr (kGroup == 1 && kHeld > 0) {
#pragma unroll
        for (int first = 0; first < kHeld; first += kPanelColumns) {
          held.template columns<kPanelColumns>(first) =
              stages_.vo_stage(vo_.acquire()).load_rows(first_row_);
          vo_.advance();
          release_after_reading(used_vo_, sharers_);
        }
      }
      kept_.acquire();
      return held;
    }

    /// The product of a kept tile with the first `kDepth` columns of the passing one.
    template <int kDepth, class Kept>
    ATTNKIT_DEVICE void multiply(Scores& result, const Kept& kept) {
      const auto take = [&]<int kWidth>(int part) {
        stages_.parts[part].full[0].wait(parity_);
        fence_gathered();
        const auto left = kept.template rows_within<kWidth>(part * kPart);
        const auto right = stages_.passing_qk.template rows_within<kWidth>(part * kPart);
        part == 0 ? wgmma(result, left, right) : wgmma_add(result, left, right);
      };
#pragma unroll
      for (int part = 0; part < kParts; ++part) take.template operator()<kPart>(part);
      if constexpr (kDepth > kValueDim) take.template operator()<kRope>(kParts);
      wgmma_wait<0>(result);
    }

    /// dP = dO Vᵀ
    ATTNKIT_DEVICE void multiply_values(Scores& result, Held& held) {
#pragma unroll
      for (int first = 0; first < kValueDim; first += kPanelColumns) {
        const auto right = stages_.vo_stage(vo_.acquire()).rows();
        vo_.advance();
        fence_gathered();
        const auto add = [&](auto&& left) {
          first == 0 ? wgmma(result, left, right) : wgmma_add(result, left, right);
        };
        if (first < kHeld) {
          add(held.template columns<kPanelColumns>(first));
        } else {
          add(stages_.vo.template rows_within<kPanelColumns>(first - kHeld));
        }
        if (first == 0) continue;
        wgmma_wait<1>();
        used_vo_.release_in_cluster(sharers_);
      }
      wgmma_wait<0>(result);
      used_vo_.release_in_cluster(sharers_);
    }

    ATTNKIT_DEVICE Operand16 make_and_trade(Held& held) {
      Scores gradients;
      if constexpr (kLatents) {
        multiply<kValueDim>(gradients, stages_.vo);
      } else {
        multiply_values(gradients, held);
      }
#pragma unroll
      for (int at = 0; at < Scores::kSize / 4; ++at) {
        const float* four = &gradients.values[4 * at];
        exchanged(at) = {four[0], four[1], four[2], four[3]};
      }
      announce(kHasDp);
      // The twin has waited for the parts that this one multiplies next.
      named_barrier_sync(kHasDs, 2 * kThreadsPerGroup);
      if constexpr (!kLatents) fence_gathered();
      Operand16 ds;
#pragma unroll
      for (int at = 0; at < kWideRows / 16; ++at) {
        const uint4 words = reinterpret_cast<uint4&>(exchanged(at));
        ds.template columns<16>(16 * at) = {words.x, words.y, words.z, words.w};
      }
      return ds;
    }

    /// dS = P (dP - delta)
    template <class Statistics>
    ATTNKIT_DEVICE Operand16 trade_for_gradients(Scores& weights, const Statistics& statistics) {
      Operand16 ds;
      named_barrier_sync(kHasDp, 2 * kThreadsPerGroup);
#pragma unroll
      for (int at = 0; at < kWideRows / 16; ++at) {
        const float4 low = exchanged(2 * at), high = exchanged(2 * at + 1);
        Accumulator<16> gradients{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        to_score_gradients(gradients, weights.template columns<16>(16 * at), statistics, 16 * at);
        const auto [pairs] = ds.template columns<16>(16 * at) = narrow<Element>(gradients);
        reinterpret_cast<uint4&>(exchanged(at)) = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
      announce(kHasDs);
      return ds;
    }

    Stages& stages_;
    int first_row_, sharers_;
    std::uint32_t parity_ = 0;
    RingReader<1> kept_;
    RingReader<kVoStages> vo_, used_vo_;
  };
};

}  // namespace attnkit::gpu::sm90
