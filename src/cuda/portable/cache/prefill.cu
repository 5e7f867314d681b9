// Prefill from a cache, with any steps beside it: blocks claim the parts of a PrefillSchedule.
#include "cuda/decode/prefill_claims.cuh"
#include "cuda/portable/cache/segment.cuh"

namespace attnkit::gpu::portable {
namespace {

template <class Kernel>
__global__ void __launch_bounds__(Kernel::Loop::kThreads, Kernel::Loop::kBlocks)
    prefill_kernel(const __grid_constant__ DecodeParams params,
                   const __grid_constant__ PrefillSchedule schedule, Stored stored) {
  const auto claim = [](int* counter) {
    return for_whole_block([&] { return atomicAdd(counter, 1); });
  };
  claim_segments(params, schedule, claim, [&](Segment segment) {
    segment.tiles = PrefillSchedule::cut(segment, segment.faulty ? Range{} : segment.tiles);
    segment.keys = params.schedule.keys_of(segment.parts.unit, schedule.unit_rows);
    Kernel::run(params, stored, shared_memory<typename Kernel::Shared>(), segment);
  });
}

}  // namespace

DecodePlanning plan_prefill(const AttentionProblem& problem, Queue& queue) {
  const RowsTuning tuning = prefill_tuning(problem);
  const PrefillSchedule schedule =
      prefill_schedule(problem, queue.info().multiprocessors * tuning.blocks_per_multiprocessor,
                       {tuning.rows(), kDecodeKeys}, queue);
  const auto launch = [&, schedule, tuning](const DecodeParams& params, const TensorView& k,
                                            const TensorView&) {
    plan_prefill_batch(params.schedule, schedule, queue);
    with_16_bit_element(problem.q.dtype, [&]<class Element>(Element) {
      with_constant<64, 128, kWidestDim>(tuning.dim, [&](auto dim) {
        with_constant<false, true>(is_modified(problem), [&](auto modified) {
          constexpr RowsTuning kTuning = prefill_tuning(decltype(dim)::value, modified());
          using Kernel = SegmentAttention<Element, kTuning, kTuning.rows(),
                                          modified() ? kModifiers : Features::kPlain>;
          queue.launch(
              prefill_kernel<Kernel>,
              {schedule.blocks, Kernel::Loop::kThreads, shared_bytes<typename Kernel::Shared>()},
              params, schedule, stored_as(k));
        });
      });
    });
  };
  return {.blocks = schedule.blocks, .launch = launch, .leaves_room = false, .prefill = schedule};
}

}  // namespace attnkit::gpu::portable
