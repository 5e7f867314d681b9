// Split-KV decoding: each block takes an equal share of all keys.
#include "cuda/decode/share.cuh"
#include "cuda/portable/cache/segment.cuh"

namespace attnkit::gpu::portable {
namespace {

template <class Kernel>
__global__ void __launch_bounds__(Kernel::Loop::kThreads, Kernel::Loop::kBlocks)
    decode_kernel(const __grid_constant__ DecodeParams params, Stored stored, int most_tiles) {
  using Finder = ShareFinder<Kernel::Loop::kThreads>;
  __shared__ alignas(Finder) char memory[sizeof(Finder)];
  const DecodeSchedule::Share& share =
      reinterpret_cast<Finder*>(memory)->find(params.schedule, blockIdx.x);
  for_each_own_segment(params, blockIdx.x, share, threadIdx.x == 0, [&](const Segment& segment) {
    const bool read_again = segment.parts.unit.sequence.q_len * params.schedule.group > kUnitRows;
    Kernel::run(params, stored, shared_memory<typename Kernel::Shared>(), segment,
                share.quota <= most_tiles && !read_again);
  });
}

}  // namespace

DecodePlanning plan_decode(const AttentionProblem& problem, Queue& queue) {
  const auto launch = [&](const DecodeParams& params, const TensorView& k, const TensorView& v) {
    const auto launch_with = [&]<class Element, RowsTuning kTuning>() {
      using Kernel = SegmentAttention<Element, kTuning, kUnitRows, Features::kGeneral>;
      queue.launch(decode_kernel<Kernel>,
                   {params.schedule.blocks(), Kernel::Loop::kThreads,
                    shared_bytes<typename Kernel::Shared>()},
                   params, stored_as(k), getenv("AK_T") ? atoi(getenv("AK_T")) : 0);
    };
    const bool has_many_rows =
        std::int64_t{problem.mean_q_len()} * params.schedule.group > kWideRows;
    if (has_many_rows && row_dim(problem) == kWideKeyDim && starts_rows_of(v, k)) {
      return with_16_bit_element(problem.q.dtype, [&]<class Element>(Element) {
        launch_with.template operator()<Element, kManyLatentRows>();
      });
    }
    with_rows_tuning<decode_tuning>(problem.q.dtype, k, v, launch_with);
  };
  int each = decode_tuning(row_dim(problem)).blocks_per_multiprocessor;
  if (getenv("AK_B")) each = min_of(each, atoi(getenv("AK_B")));
  return {queue.info().multiprocessors * each, launch};
}

}  // namespace attnkit::gpu::portable
