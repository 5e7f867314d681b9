#include <algorithm>

#include "cuda/common/decode.h"
#include "cuda/common/decode_share.cuh"
#include "cuda/common/element_types.cuh"
#include "cuda/common/partial.cuh"

namespace attnkit::gpu {
namespace {

constexpr int kWarps = 8, kMaxBlocksPerRecord = 16;
/// A warp takes a piece of one row. Its lanes spread over the parts as well as the columns, and
/// each reads several parts at once, as the time goes into waiting for memory.
constexpr int kRunsPerPiece = 8, kPieceLength = kRunsPerPiece * Run::kLength;
constexpr int kPartsPerRound = kWarpSize / kRunsPerPiece, kBatch = 4;

/// Writes the first `count` elements of a run, or all of it.
template <class Element>
ATTNKIT_DEVICE void store_within(const Run& run, Element* to, int count) {
  if (count >= Run::kLength && reinterpret_cast<std::uintptr_t>(to) % 16 == 0) return run.store(to);
#pragma unroll
  for (int i = 0; i < Run::kLength; ++i) {
    if (i < count) to[i] = static_cast<Element>(run.values[i]);
  }
}

ATTNKIT_DEVICE PartialRun merge_run(const PartialResults& partials, const UnitParts& parts, int row,
                                    int column) {
  PartialRun merged;
#pragma unroll 1
  for (int first = lane_index() / kRunsPerPiece; first < parts.count;
       first += kBatch * kPartsPerRound) {
    PartialRun batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * kPartsPerRound;
      if (part >= parts.count) continue;
      const std::int64_t at = std::int64_t{parts.slot(part)} * partials.rows + row;
      batch[i] =
          PartialRun::of(Run::load(partials.out + at * partials.width + column), partials.lse[at]);
    }
#pragma unroll
    for (const PartialRun& part : batch) merged.absorb(part);
  }
#pragma unroll 1
  for (int distance = kRunsPerPiece; distance < kWarpSize; distance *= 2) {
    merged.absorb(merged.of_lane(lane_index() ^ distance));
  }
  return merged;
}

/// Waits for the decode kernel. A plain schedule is worked out again meanwhile, which is sooner
/// done than reading the record afterwards.
ATTNKIT_DEVICE UnitParts await_record(const DecodeParams& params, int record, bool plain) {
  const DecodeSchedule& schedule = params.schedule;
  UnitParts parts;
  if (plain) {
    const DecodeSchedule::Share share = find_plain_share(schedule, record);
    schedule.for_each_segment<true>(record, share, [&](const Segment& segment) {
      if (schedule.record_of(segment, record) >= 0) parts = segment.parts;
    });
    // One block's wait keeps later work behind the decode kernel.
    if (parts.count <= 1 && blockIdx.x > 0) return parts;
  }
  await_previous_kernel();
  return plain ? parts : params.partials.records[record];
}

template <class Element>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    merge_parts_kernel(const __grid_constant__ DecodeParams params, int dim, Divisor pieces_per_row,
                       Divisor blocks_per_record, bool plain) {
  const PartialResults& partials = params.partials;
  const int block = blockIdx.x;
  const UnitParts parts = await_record(params, block / blocks_per_record, plain);
  if (parts.count <= 1) return;
  const Sequence& sequence = parts.unit.sequence;

  const int pieces = min(partials.rows, params.rows_from(parts.unit)) * pieces_per_row;
#pragma unroll 1
  for (int piece = block % blocks_per_record * kWarps + threadIdx.x / kWarpSize; piece < pieces;
       piece += blocks_per_record * kWarps) {
    const int row = piece / pieces_per_row;
    const int column =
        piece % pieces_per_row * kPieceLength + lane_index() % kRunsPerPiece * Run::kLength;
    const PartialRun merged = merge_run(partials, parts, row, column);
    if (lane_index() >= kRunsPerPiece) continue;

    const auto [token, head] = params.query_of(parts.unit, row);
    store_within(merged.out(),
                 params.out.at<Element>(sequence, Axis::kQueries, token, head) + column,
                 dim - column);
    float* lse = params.lse.at<float>(sequence, Axis::kQueries, token, head);
    if (column == 0 && lse != nullptr) *lse = merged.lse();
  }
}

}  // namespace

void merge_parts(const DecodeParams& params, DType dtype, int dim, Queue& queue) {
  const int pieces_per_row = params.partials.width / kPieceLength;
  const int blocks_per_record =
      std::min(ceil_div(params.partials.rows * pieces_per_row, kWarps), kMaxBlocksPerRecord);
  with_element(dtype, [&]<class Element>(Element) {
    queue.launch(merge_parts_kernel<Element>,
                 {.blocks = std::int64_t{params.schedule.records()} * blocks_per_record,
                  .threads = kWarps * kWarpSize,
                  .starts_early = true},
                 params, dim, Divisor(pieces_per_row), Divisor(blocks_per_record),
                 params.schedule.is_plain());
  });
}

}  // namespace attnkit::gpu
