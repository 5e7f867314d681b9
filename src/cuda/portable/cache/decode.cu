// Split-KV decoding: each block takes an equal share of all keys.
#include "cuda/decode/cut_units.cuh"
#include "cuda/decode/share.cuh"
#include "cuda/portable/cache/segment.cuh"

namespace attnkit::gpu::portable {
namespace {

struct Reading {
  Stored stored;
  int tile_bytes;  ///< when each block of a multiprocessor reads one
  bool is_plain;   ///< the schedule
};

template <class Element, RowsTuning kTuning>
struct Decode {
  using Attention = SegmentAttention<Element, kTuning, kUnitRows, Features::kGeneral>;
  using Loop = typename Attention::Loop;

  struct Shared : Attention::Shared {
    ShareFinder<Loop::kThreads> finder;
    CutUnits cut;
  };

  ATTNKIT_DEVICE static void run(const DecodeParams& params, const Reading& reading) {
    Shared& shared = shared_memory<Shared>();
    const DecodeSchedule::Share& share = reading.is_plain
                                             ? shared.finder.find_plain(params.schedule, blockIdx.x)
                                             : shared.finder.find(params.schedule, blockIdx.x);
    const bool merges = kTuning.streams && params.partials.arrivals != nullptr;
    int cut_units = 0;
    const auto attend = [&](const Segment& segment) {
      if (merges && segment.parts.count > 1) {
        if (threadIdx.x == 0) shared.cut.parts[cut_units] = segment.parts;
        ++cut_units;
      }
      Attention::run(params, reading.stored, shared, segment,
                     reads_much(share, reading.tile_bytes) ||
                         shares_keys(params.schedule, segment.parts.unit));
    };
    for_each_own_segment(params, blockIdx.x, share, !merges && threadIdx.x == 0, attend);
    if (cut_units == 0) return;
    shared.cut.template merge<Element>(params, cut_units, threadIdx.x, Loop::kThreads,
                                       [] { __syncthreads(); });
  }
};

template <class Kernel, int kBlocks>
__global__ void __launch_bounds__(Kernel::Loop::kThreads, kBlocks)
    decode_kernel(const __grid_constant__ DecodeParams params, const Reading reading) {
  Kernel::run(params, reading);
}

}  // namespace

DecodePlanning plan_decode(const AttentionProblem& problem, Queue& queue) {
  const RowsTuning tuning = decode_tuning(row_dim(problem));
  const auto key_size = static_cast<int>(size_of(problem.k.dtype));
  const int each = decoding_blocks(tuning, key_size == 1);
  const int tile_bytes = each * kDecodeKeys * (tuning.dim + tuning.v_dim) * key_size;
  const auto launch = [&, tile_bytes](const DecodeParams& params, const TensorView& k,
                                      const TensorView& v) {
    const auto launch_with = [&]<class Element, RowsTuning kTuning>() {
      using Kernel = Decode<Element, kTuning>;
      queue.launch(stored_as(k) == Stored::kFp8
                       ? decode_kernel<Kernel, decoding_blocks(kTuning, true)>
                       : decode_kernel<Kernel, decoding_blocks(kTuning, false)>,
                   {params.schedule.blocks(), Kernel::Loop::kThreads,
                    shared_bytes<typename Kernel::Shared>()},
                   params, Reading{stored_as(k), tile_bytes, params.schedule.is_plain()});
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
  return {
      .blocks = queue.info().multiprocessors * each, .launch = launch, .can_merge = tuning.streams};
}

}  // namespace attnkit::gpu::portable
