// Each kind of mask, from its constructor through its tables to the CPU kernels.
#include "core/mask/lowering.h"

#include <gtest/gtest.h>

#include <limits>

#include "attnkit/error.h"
#include "cpu_trial.h"

namespace attnkit::testing {
namespace {

constexpr Sizes kBatched{.batch = 2, .q_len = 140, .k_len = 270, .heads = 4, .dim = 8, .v_dim = 8};
constexpr Sizes kPacked{
    .q_len = 200, .k_len = 300, .heads = 4, .dim = 8, .v_dim = 8, .packed = true};

/// Spreads consecutive numbers over [0, limit).
std::int64_t scrambled(std::int64_t n, int limit) {
  return (n * n * 7919 + n * 104729 + 11) % 1000003 % limit;
}

TEST(MaskLowering, RangesInAnyOrderAndOfAnySize) {
  const auto start_of = [](std::int64_t n) {
    return n % 9 == 0 ? std::numeric_limits<std::int64_t>::min() : scrambled(n, 200) - 20;
  };
  const auto end_of = [](std::int64_t n) {
    return n % 11 == 0 ? std::int64_t{1} << 32 : scrambled(n, 300);
  };
  Array start({2, 4, 140}, DType::kInt64, Layout::kScattered), end({140}, DType::kInt64);
  Trial trial(kBatched);
  trial.options.mask = Mask::ranges(start.fill(start_of).view(), end.fill(end_of).view());
  trial.sees = [&](const Place& at) {
    return start_of((at.sequence * 4 + at.head) * 140 + at.row) <= at.key &&
           at.key < end_of(at.row);
  };
  trial.check();
}

TEST(MaskLowering, PackedRangesAreIndexedByToken) {
  Array end({200}, DType::kInt32);
  Trial trial(kPacked);
  trial.pack({0, 70, 200}, {0, 160, 300});
  trial.options.mask = Mask::row_ends(end.fill([](auto n) { return scrambled(n, 170); }).view());
  trial.sees = [](const Place& at) { return at.key < scrambled(at.sequence * 70 + at.row, 170); };
  trial.check();
}

TEST(MaskLowering, PackedSequencesMayReuseDocumentIds) {
  const auto id_of = [](std::int64_t token) { return token % 100 / 37; };
  Array ids({300}, DType::kInt32);
  Trial trial(kPacked);
  trial.pack({0, 60, 60, 100, 200}, {0, 100, 100, 200, 300});
  trial.options.mask = Mask::documents(ids.fill(id_of).view());
  trial.sees = [&](const Place& at) { return id_of(at.position) == id_of(at.key); };
  trial.check();
}

TEST(MaskLowering, DocumentsMayBeScatteredAndHaveAnyIds) {
  for (const int run : {1, 7, 80}) {
    SCOPED_TRACE(run);
    // These differ only in their upper halves.
    const auto id_of = [&](std::int64_t token) { return (scrambled(token / run, 3) - 1) << 40; };
    Array ids({2, 270}, DType::kInt64, Layout::kScattered), packed_ids({300}, DType::kInt64);
    Trial batched(kBatched), packed(kPacked);
    batched.options.mask = Mask::documents(ids.fill(id_of).view());
    batched.sees = [&](const Place& at) {
      return id_of(at.sequence * 270 + at.position) == id_of(at.sequence * 270 + at.key);
    };
    batched.check();
    packed.pack({0, 70, 200}, {0, 130, 300});
    packed.options.mask = Mask::documents(packed_ids.fill(id_of).view());
    packed.sees = [&](const Place& at) {
      return id_of(at.sequence * 130 + at.position) == id_of(at.sequence * 130 + at.key);
    };
    packed.check();
  }
}

TEST(MaskLowering, BlocksAndDenseArraysBroadcast) {
  constexpr MaskExtent kBlocks[] = {{1, 1},  {5, 5},  {33, 33}, {64, 64}, {100, 100},
                                    {1, 64}, {64, 1}, {7, 40},  {50, 3}};
  for (const MaskExtent block : kBlocks) {
    for (int axes = 0; axes < 16; axes += 3) {
      SCOPED_TRACE(::testing::Message() << block.rows << " x " << block.keys << ", axes " << axes);
      Shape shape{2, 4, ceil_div<std::int64_t>(140, block.rows),
                  ceil_div<std::int64_t>(270, block.keys)};
      for (int axis = 0; axis < 4; ++axis) {
        if ((axes >> axis & 1) != 0) shape[axis] = 1;
      }
      const auto flag_of = [](std::int64_t n) { return scrambled(n, 3); };
      Array visible(shape, DType::kBool, axes == 3 ? Layout::kScattered : Layout::kRowMajor);
      Trial trial(kBatched);
      const TensorView flags = visible.fill(flag_of).view();
      trial.options.mask =
          block.rows == block.keys ? Mask::blocks(flags, block.rows) : Mask::blocks(flags, block);
      trial.sees = [&](const Place& at) {
        const std::int64_t slice = at.sequence % shape[0] * shape[1] + at.head % shape[1];
        return flag_of((slice * shape[2] + at.row / block.rows % shape[2]) * shape[3] +
                       at.key / block.keys % shape[3]) != 0;
      };
      trial.check();
    }
  }
}

TEST(MaskLowering, AMaskForSomeLengthsRefusesOthers) {
  const Mask mask = Mask::window(9).only_for({140, 270});
  Trial trial(kBatched);
  trial.options.mask = mask;
  trial.sees = [](const Place& at) { return at.position - 9 <= at.key && at.key <= at.position; };
  trial.check();

  const AttentionInputs swapped{trial.k.view(), trial.k.view(), trial.v.view()};
  for (const Mask& expression : {mask, mask | Mask(), Mask() & mask, Mask::causal() | mask}) {
    EXPECT_THROW((void)mask_plan_bytes(swapped, {.mask = expression}), ValueError);
  }
  EXPECT_THROW((void)(mask & Mask().only_for({140, 271})), ValueError);
}

TEST(MaskLowering, ExpressionsUnderAStoredPlan) {
  Array ids({2, 270}, DType::kInt64), lengths({2}, DType::kInt32);
  ids.fill([](std::int64_t n) { return n / 95; });
  lengths.fill([](std::int64_t n) { return 180 + 30 * n; });
  Trial trial(kBatched);
  trial.options.mask = Mask::window(3, 2, Alignment::kTopLeft) |
                       (Mask::documents(ids.view()) & Mask::prefix_lm(lengths.view()));
  trial.sees = [](const Place& at) {
    const int first = at.sequence * 270;
    return (at.row - 3 <= at.key && at.key <= at.row + 2) ||
           ((first + at.position) / 95 == (first + at.key) / 95 &&
            (at.key < 180 + 30 * at.sequence || at.key <= at.position));
  };
  trial.check();

  struct alignas(64) Line {
    std::byte bytes[64];
  };
  const AttentionInputs inputs{trial.q.view(), trial.k.view(), trial.v.view()};
  std::vector<Line> plan(mask_plan_bytes(inputs, trial.options) / sizeof(Line));
  plan_mask(inputs, trial.options, plan.data());
  trial.options.mask_plan = plan.data();
  ids.fill([](std::int64_t) { return 0; });
  trial.check();
}

TEST(MaskLowering, TheLongestChainFitsTheStack) {
  Trial trial(kBatched);
  trial.options.mask = Mask::window(0, 0);
  for (std::int64_t leaf = 1; leaf < Mask::kMaxLeaves; ++leaf) {
    trial.options.mask = Mask::window(7 * leaf, -7 * leaf) | trial.options.mask;
  }
  trial.sees = [](const Place& at) {
    const int back = at.position - at.key;
    return back >= 0 && back % 7 == 0 && back / 7 < Mask::kMaxLeaves;
  };
  trial.check();
}

TEST(MaskLowering, RangeTablesAreLinearAndStoreRepeatedAxesOnce) {
  constexpr int kLength = 1 << 20;
  AttentionProblem problem;
  problem.q = problem.k = TensorView::contiguous(nullptr, DType::kFloat32, {8, kLength, 16, 64});
  TensorView ends = TensorView::contiguous(nullptr, DType::kInt32, {8, 16, kLength});
  ends.strides[0] = 0;
  problem.mask = {{.kind = Mask::Node::Kind::kRanges, .values = ends}};
  const LoweredMask lowered = lower_mask(problem);
  EXPECT_EQ(lowered.bytes, sizeof(Range) * 16 * kLength);
  EXPECT_FALSE(lowered.varies_by_sequence);
  EXPECT_TRUE(lowered.program.varies_by_head());
}

TEST(MaskLowering, LargeBlocksTakeOneBitEach) {
  constexpr int kLength = 1 << 20, kBlocks = kLength / 128;
  AttentionProblem problem;
  problem.q = problem.k = TensorView::contiguous(nullptr, DType::kFloat32, {1, kLength, 16, 64});
  const TensorView flags = TensorView::contiguous(nullptr, DType::kBool, {1, 1, kBlocks, kBlocks});
  problem.mask = Mask::blocks(flags, 128).nodes();
  EXPECT_EQ(lower_mask(problem).bytes, kBlocks * kBlocks / 8);
}

}  // namespace
}  // namespace attnkit::testing
