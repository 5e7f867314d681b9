// Radix selection: a block finds the cut through one row of ranks, a digit at a time from the top,
// and then writes the keys above it in ascending order.
#include <limits>

#include "attnkit/error.h"
#include "cuda/ptx/warp.cuh"
#include "cuda/top_keys/kernels.h"

namespace attnkit::gpu {
namespace {

/// Large blocks keep few rows open at a time, so that L2 serves each sweep after the first.
constexpr int kThreads = 512, kBlocksPerMultiprocessor = 2;
constexpr int kRankBits = 32, kDigitBits = 11, kBins = 1 << kDigitBits;
constexpr int kBinsPerThread = kBins / kThreads;
/// A thread has this many loads of four ranks in flight.
constexpr int kLoads = 4, kRanksPerThread = 4 * kLoads, kRanksPerStep = kThreads * kRanksPerThread;

/// Takes the ranks whose bits from `shift` up exceed `prefix`, and the first `ties` that equal it.
struct Cut {
  std::uint32_t prefix;
  int shift, ties;
  int candidates;  ///< how many equal it
};

struct Shared {
  int bins[kBins];
  BlockScan<int, kThreads> scan;
  Cut cut;
};

struct Row {
  const std::uint32_t* ranks;
  int keys;

  /// Calls `visit(n, rank)` for the thread's ranks of one step: fours from `first`, `stride` apart.
  template <class Visit>
  ATTNKIT_DEVICE void for_each(int first, int stride, Visit visit) const {
    uint4 fours[kLoads] = {};
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int key = first + load * stride;
      if (key < keys) fours[load] = *reinterpret_cast<const uint4*>(ranks + key);
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const std::uint32_t four[] = {fours[load].x, fours[load].y, fours[load].z, fours[load].w};
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        if (first + load * stride + at < keys) visit(4 * load + at, four[at]);
      }
    }
  }
};

/// The same keys, with one more digit in the prefix.
ATTNKIT_DEVICE Cut refine(const Cut& cut, const Row& row, Shared& shared) {
  const int bits = min(cut.shift, kDigitBits), shift = cut.shift - bits;
  const std::uint32_t lowest = cut.prefix << bits;
  // Threads take the bins from the highest down.
  const int top_bin = kBins - 1 - threadIdx.x * kBinsPerThread;
#pragma unroll
  for (int at = 0; at < kBinsPerThread; ++at) shared.bins[top_bin - at] = 0;
  __syncthreads();
  for (int first = 4 * threadIdx.x; first < row.keys; first += kRanksPerStep) {
    row.for_each(first, 4 * kThreads, [&](int, std::uint32_t rank) {
      const std::uint32_t digit = (rank >> shift) - lowest;
      if (digit < 1U << bits) atomicAdd(&shared.bins[digit], 1);
    });
  }
  __syncthreads();

  int own = 0;
#pragma unroll
  for (int at = 0; at < kBinsPerThread; ++at) own += shared.bins[top_bin - at];
  int above = shared.scan.exclusive(own).before;
#pragma unroll
  for (int at = 0; at < kBinsPerThread; ++at) {
    const int size = shared.bins[top_bin - at];
    if (above < cut.ties && cut.ties <= above + size) {
      shared.cut = {lowest + top_bin - at, shift, cut.ties - above, size};
    }
    above += size;
  }
  __syncthreads();
  return shared.cut;
}

template <class Write>
ATTNKIT_DEVICE void write_keys(const Cut& cut, const Row& row, Shared& shared, Write write) {
  // One scan counts the higher ranks in its low half and the ties in its high half.
  constexpr int kTie = 1 << 16;
  static_assert(kRanksPerStep < kTie / 2);
  int earlier_higher = 0, earlier_ties = 0;
  for (int step = 0; step < row.keys; step += kRanksPerStep) {
    const int first = step + threadIdx.x * kRanksPerThread;
    std::uint32_t higher = 0, tied = 0;
    row.for_each(first, 4, [&](int n, std::uint32_t rank) {
      if (rank >> cut.shift > cut.prefix) higher |= 1U << n;
      if (rank >> cut.shift == cut.prefix) tied |= 1U << n;
    });
    const auto [before, total] = shared.scan.exclusive(__popc(higher) + __popc(tied) * kTie);
    int ties = earlier_ties + before / kTie;
    int place = earlier_higher + before % kTie + min(ties, cut.ties);
    for (std::uint32_t left = higher | tied; left != 0; left &= left - 1) {
      const int n = __ffs(left) - 1;
      if ((higher >> n & 1) != 0 || ties++ < cut.ties) write(place++, first + n);
    }
    earlier_higher += total % kTie;
    earlier_ties += total / kTie;
    __syncthreads();  // before the scan serves again
  }
}

struct Indices {
  std::int32_t* data;
  std::int64_t batch_stride, token_stride, stride;
};

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    select_kernel(const __grid_constant__ TopKeysPass pass, const Indices out) {
  __shared__ Shared shared;
  const int at = pass.tokens - 1 - blockIdx.x;  // the longest rows first
  const auto [batch, token] = pass.place_of(at);
  std::int32_t* own = out.data + batch * out.batch_stride + token * out.token_stride;
  const auto write = [&](int place, int key) { own[place * out.stride] = key; };
  const int keys = pass.keys_of(at);
  if (keys <= pass.count) {
    for (int key = threadIdx.x; key < pass.count; key += kThreads)
      write(key, key < keys ? key : -1);
    return;
  }
  const Row row{pass.ranks + at * pass.pitch, keys};
  Cut cut{.prefix = 0, .shift = kRankBits, .ties = pass.count, .candidates = keys};
  while (cut.shift > 0 && cut.candidates > cut.ties) cut = refine(cut, row, shared);
  write_keys(cut, row, shared, write);
}

}  // namespace

void rank_and_select(const TopKeysProblem& problem, const TensorView& out, RankTiling tiling,
                     const std::function<void(const TopKeysPass&)>& rank, Queue& queue) {
  if (out.elements() == 0) return;
  const AttentionProblem& of = problem.attention;
  const std::int64_t tokens = std::int64_t{of.batch()} * of.q_len();
  if (tokens > std::numeric_limits<int>::max()) {
    throw Unsupported("the call has more than 2^31 queries");
  }
  const bool has_choice = of.k_len() > problem.count;
  const std::int64_t step = has_choice ? min_of(tokens_per_pass(of), tokens) : tokens;
  TopKeysPass pass{.sequences = sequences_of(of),
                   .band = of.band,
                   .count = problem.count,
                   .tiling = tiling,
                   .pitch = round_up(of.k_len(), kRankedKeys)};
  if (has_choice) pass.ranks = queue.scratch<std::uint32_t>(step * pass.pitch);
  const Indices indices{static_cast<std::int32_t*>(out.data), out.strides[0], out.strides[2],
                        out.strides[3]};
  for (std::int64_t first = 0; first < tokens; first += step) {
    pass.first_token = static_cast<int>(first);
    pass.tokens = static_cast<int>(min_of(step, tokens - first));
    if (has_choice) {
      pass.strips = strips_for(pass, queue.info().multiprocessors);
      rank(pass);
    }
    queue.launch(select_kernel, {pass.tokens, kThreads}, pass, indices);
  }
}

}  // namespace attnkit::gpu
