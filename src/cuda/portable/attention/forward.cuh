// The forward pass. A block keeps a tile of queries while the keys and values pass by.
#pragma once

#include "cuda/portable/attention/bias.cuh"
#include "cuda/portable/attention/frame.cuh"
#include "cuda/portable/tile/shared_tile.cuh"
#include "cuda/softmax/epilogue.cuh"

namespace attnkit::gpu::portable {

template <class Element, ForwardTuning kTuning, Features kFeatures>
struct Forward {
  using Params = ForwardParams;

  static constexpr int kThreads = ForwardTuning::kWarps * kWarpSize;
  static constexpr int kDim = kTuning.dim, kQueries = kTuning.queries(), kKeys = kTuning.keys;
  static constexpr int kWarpQueries = kTuning.warp_queries;
  static constexpr Tiling kTiling{.kept = Axis::kQueries,
                                  .kept_rows = kQueries,
                                  .blocks_per_multiprocessor = kTuning.blocks_per_multiprocessor,
                                  .persistent = false};

  struct Shared {
    SharedTile<Element, kKeys, kDim> k, v;
    SharedTile<Element, kQueries, kDim> q;
    [[no_unique_address]] BiasSource<Element, kDim, kFeatures, kQueries, kKeys> bias;
    Work work;
  };

  ATTNKIT_DEVICE static int claim(const Params&) { return blockIdx.x; }

  ATTNKIT_DEVICE static void run(const Params& params, Shared& shared, const Work& work) {
    const Workload& workload = params.workload;
    const Sequence& sequence = work.sequence;
    const int warp_row = uniform(threadIdx.x / kWarpSize) * kWarpQueries;
    const int kv_head = work.head / workload.group;
    const GlobalRows<Element> k(params.k, sequence, Axis::kKeys, kv_head);
    const GlobalRows<Element> v(params.v, sequence, Axis::kKeys, kv_head);
    const TileWalk<Axis::kQueries, kQueries, kKeys, kFeatures> walk(workload, work, work.head);
    const HeadModifiers<Element, kFeatures> modifiers(workload.modifiers, sequence, work.head);
    const auto load_keys = [&](int first) {
      shared.k.template load<kThreads>(k, first);
      shared.bias.template load<kThreads>(workload.modifiers, sequence, work.head, work.first,
                                          first);
    };
    const OnlineSoftmax fresh(workload.modifiers.unit);
    OnlineSoftmax softmax[] = {fresh, fresh};  // one for each 16 of the warp's queries
    Sums<kWarpQueries, kDim> out{};

    if (auto step = walk.start(); step.exists()) {
      load_keys(step.first);
      shared.q.template load<kThreads>({params.q, sequence, Axis::kQueries, work.head}, work.first);
      // The values load while the keys are multiplied, and the next keys while the values are.
      do {
        await_tiles();
        if (step.partial) {
          const std::uint64_t unseen = unseen_keys(workload, work, step.first);
          shared.v.template load<kThreads>(
              v, step.first, [&](int key) { return (unseen >> (key - step.first) & 1) != 0; });
        } else {
          shared.v.template load<kThreads>(v, step.first);
        }
        Sums<kWarpQueries, kKeys> scores{};
        add_scores(scores, shared, warp_row);  // S = Q Kᵀ
        const auto tile_of = [&, first_key = step.first](int part) {
          return ScoreTile<Axis::kQueries>{sequence, work.head,
                                           work.first + warp_row + part * kRowsPerWarp, first_key};
        };
        scores.for_each_part([&](auto& part, int index) {
          modifiers.apply(part, tile_of(index), [&](float factor) {
            shared.bias.add(part, factor, workload.modifiers, tile_of(index),
                            warp_row + index * kRowsPerWarp, 0);
          });
        });
        if (step.partial) hide<kFeatures>(scores, workload, tile_of(0));
        step = walk.after(step);

        await_tiles();
        if (step.exists()) load_keys(step.first);
        scores.for_each_part([&](auto& part, int index) {
          out.parts[index] *= softmax[index].template absorb<kIsFloat<Element>>(part);
          modifiers.drop(part, tile_of(index));
        });
        // O += P V
        add_product<kKeys, Terms::kAllOfRight>(out, as_left_side<Element>(scores), shared.v.view());
      } while (step.exists());
    }

    out.for_each_part([&](auto& part, int index) {
      const int row = work.first + warp_row + index * kRowsPerWarp;
      forward_epilogue<kFeatures>(part, softmax[index], params, work, row, [&] {
        GlobalRows<Element>(params.out, sequence, Axis::kQueries, work.head).write(part, row, 0);
      });
    });
  }

  /// Bit n says that no query sees key `first + n`.
  ATTNKIT_DEVICE static std::uint64_t unseen_keys(const Workload& workload, const Work& work,
                                                  int first) {
    const auto from = [&](int key) -> std::uint64_t {
      return workload.mask.unseen_from(work.sequence, work.head / workload.group, key,
                                       workload.planned<kFeatures>());
    };
    static_assert(kKeys <= 2 * kKeysPerWord);
    return from(first) | (kKeys > kKeysPerWord ? from(first + kKeysPerWord) << kKeysPerWord : 0);
  }

  /// Floats are summed slice by slice, to round as the backward's do. Otherwise its weights would
  /// not fit the output, and keys with a large common part would magnify that in dq.
  ATTNKIT_DEVICE static void add_scores(Sums<kWarpQueries, kKeys>& scores, const Shared& shared,
                                        int warp_row) {
    if constexpr (kIsFloat<Element> && kDim > kFloatSliceDim) {
      static_assert(kWarpQueries == kRowsPerWarp);
#pragma unroll 1
      for (int column = 0; column < kDim; column += kFloatSliceDim) {
        Sums<kRowsPerWarp, kKeys> slice{};
        add_product_with_rows<kFloatSliceDim>(slice, shared.q.view(warp_row, column),
                                              shared.k.view(0, column));
        slice.parts[0].for_each(
            [&](float sum, int half, int key) { scores.parts[0].at(half, key) += sum; });
      }
    } else {
      add_product_with_rows<kDim>(scores, shared.q.view(warp_row), shared.k.view());
    }
  }
};

}  // namespace attnkit::gpu::portable
