// The forward over selected keys. A block takes some heads of one token, and each of its warps
// walks their list.
#include "cuda/gather/epilogue.cuh"
#include "cuda/gather/walk.cuh"
#include "cuda/portable/cache/rows_loop.cuh"

namespace attnkit::gpu::portable {
namespace {

template <class Element, RowsTuning kTuning>
struct Gather {
  using Loop = RowsLoop<Element, kTuning>;
  static constexpr int kKeys = Loop::kKeys;
  static_assert(kKeysPerStep == kDecodeKeys && kKeys <= kWarpSize);

  struct Shared : Loop::Shared {
    ListWork work;
  };

  /// A step's tag has a bit for each key that exists.
  ATTNKIT_DEVICE static void hide(typename Loop::Scores& scores, std::uint32_t keys) {
    const std::uint32_t own = keys >> thread_column();
    Visibility<kKeys>{{{own}, {own}}}.apply(scores.parts[0]);
  }

  ATTNKIT_DEVICE static void run(const GatherParams& params, Shared& shared) {
    const Lists& lists = params.lists;
    ListWork& work = shared.work;
    const float scale = params.modifiers.scale * params.k_scale[work.kv_head];
    Loop loop(shared, params.k, params.v, params.stored, work.rows,
              max_of<float>(scale, kSmallestUnit));  // keeps a NaN
    const auto row_at = [&](int row) { return WorkRow(work, 0, row); };
    loop.load_queries(params.q.columns,
                      [&](int row) { return row_at(row).template in<Element>(params.q); });

    bool missed_a_page = false;
    ListWalk(lists, work).for_each([&](StepKeys step, bool) {
      for (int& key : step.of) {
        if (key < 0) continue;
        key = lists.slot_of(work.sequence, key);
        missed_a_page |= key < 0;
      }
      const int slot = RowAddresses::own_key() < kWarpSize ? step.of[0] : step.of[1];
      if (!step.any()) return;
      loop.name_rows(slot >= 0,
                     [&](const Rows& array) { return lists.offset_of(array, work, slot); });
#pragma unroll 1
      for (int first = 0; first < kKeysPerStep; first += kKeys) {
        const int slots = first < kWarpSize ? step.of[0] : step.of[1];
        const std::uint32_t keys =
            __ballot_sync(kAllLanes, slots >= 0) >> first % kWarpSize & low_bits(kKeys);
        if (keys != 0) loop.advance(true, first / kKeys, keys, hide);
      }
    });
#pragma unroll 1
    while (loop.is_busy()) loop.advance(false, 0, 0, hide);

    if (__syncthreads_or(missed_a_page) != 0) {
      if (threadIdx.x == 0) work.faulty = true;
      __syncthreads();
    }
    loop.finish([&](auto& out, const OnlineSoftmax& softmax, int first_row, int first_column) {
      conclude_work<Element>(params, work, softmax, first_row + thread_row(), row_at)
          .write(out, first_column);
    });
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::Loop::kThreads, Kernel::Loop::kBlocks)
    gather_kernel(const __grid_constant__ GatherParams params) {
  auto& shared = shared_memory<typename Kernel::Shared>();
  if (blockIdx.x >= params.works()) return;
  if (threadIdx.x == 0) shared.work = params.lists.work(blockIdx.x);
  __syncthreads();
  if (shared.work.token >= 0) Kernel::run(params, shared);
}

void launch(const GatherParams& params, DType dtype, const TensorView& k, const TensorView& v,
            Queue& queue) {
  with_rows_tuning<gather_tuning>(dtype, k, v, [&]<class Element, RowsTuning kTuning>() {
    using Kernel = Gather<Element, kTuning>;
    queue.launch(
        gather_kernel<Kernel>,
        {params.lists.works(), Kernel::Loop::kThreads, shared_bytes<typename Kernel::Shared>()},
        params);
  });
}

GatherKernel kernel_for(const AttentionProblem& problem) {
  return {.step = gather_step(problem),
          .works_per_multiprocessor = gather_tuning(row_dim(problem)).blocks_per_multiprocessor,
          .forward = launch};
}

}  // namespace

void gather_forward(const AttentionProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  gpu::gather_forward(kernel_for(problem), problem, arrays, queue);
}

void gather_from_cache(const CacheProblem& problem, const ForwardArrays& arrays, Queue& queue) {
  gpu::gather_forward(kernel_for(problem.attention), problem, arrays, queue);
}

}  // namespace attnkit::gpu::portable
