#include <gtest/gtest.h>

#include "cpu_cache_trial.h"

namespace attnkit::testing {
namespace {

constexpr DType kDTypes[] = {DType::kFloat64, DType::kFloat32, DType::kBFloat16, DType::kFloat16};

/// Decode steps, a prefill chunk, and sequences without queries or without keys.
std::vector<Request> mixed_batch() { return {{1, 200}, {70, 90}, {0, 5}, {3, 64}, {1, 0}}; }

TEST(CpuCache, EveryDTypeAndLayout) {
  for (const DType dtype : kDTypes) {
    for (const Layout layout : {Layout::kRowMajor, Layout::kScattered}) {
      const Sizes sizes{.heads = 4, .dim = 40, .v_dim = 19, .dtype = dtype, .layout = layout};
      CacheTrial(sizes, mixed_batch()).check();
      CacheTrial(sizes, mixed_batch(), {.page_size = 16, .appends = false}).check();
    }
  }
}

TEST(CpuCache, AnyPageSize) {
  for (const int page_size : {1, 3, 64, 100}) {
    CacheTrial({}, mixed_batch(), {.page_size = page_size}).check();
  }
}

TEST(CpuCache, AnyGroupSizeAndNumberOfHeads) {
  for (const int group : {1, 2, 3, 7, 16, 19, 70}) {
    SCOPED_TRACE(group);
    CacheTrial({.heads = 5 * group, .kv_heads = 5, .dim = 8, .v_dim = 8}, {{1, 530}, {2, 17}})
        .check();
  }
  CacheTrial({.heads = 67, .kv_heads = 67}, {{1, 20}}).check();
}

TEST(CpuCache, HeadDimensionsAroundVectorsAndTiles) {
  for (const int dim : {1, 3, 16, 47, 64, 65, 120, 576}) {
    SCOPED_TRACE(dim);
    CacheTrial({.heads = 14, .dim = dim, .v_dim = 577 - dim, .dtype = DType::kBFloat16}, {{1, 70}})
        .check();
  }
}

TEST(CpuCache, Fp8WithAScaleForEachHead) {
  for (const Layout layout : {Layout::kRowMajor, Layout::kScattered}) {
    const Sizes sizes{.heads = 4, .dim = 37, .dtype = DType::kFloat16, .layout = layout};
    CacheTrial(sizes, mixed_batch(), {.page_size = 8, .fp8 = true}).check();
  }
}

TEST(CpuCache, EveryFp8ValueIsReadExactly) {
  CacheTrial trial({.heads = 1, .kv_heads = 1, .v_dim = 256, .dtype = DType::kFloat16}, {{1, 1}},
                   {.fp8 = true, .appends = false});
  trial.fill_cache();
  auto* stored = static_cast<std::uint8_t*>(trial.v_cache.view().data);
  for (int bits = 0; bits < 256; ++bits) stored[bits] = static_cast<std::uint8_t>(bits);
  on_each_instruction_set([&] {
    const std::vector<double> out = trial.run()["out"];
    for (int bits = 0; bits < 256; ++bits) {
      const double expected = from_float16(to_float16(from_float8(bits) * (0.7F * 0.3F)));
      EXPECT_EQ(error_of({out[256 + bits]}, {expected}), 0) << bits;
    }
  });
}

TEST(CpuCache, AWindowWithAllModifiersOverSplitKeys) {
  const ThreadCount threads(7);
  for (const bool batch_invariant : {false, true}) {
    CacheTrial trial({.heads = 8}, {{2, 3000}, {1, 40}, {20, 1500}}, {.page_size = 5});
    trial.batch_invariant = batch_invariant;
    trial.dense.options.mask = Mask::window(2000, 0);
    trial.dense.sees = [](const Place& at) { return at.key >= at.position - 2000; };
    trial.dense.options.softcap = 1.5;
    trial.dense.add_alibi();
    trial.dense.add_sinks();
    trial.check();
  }
}

TEST(CpuCache, KeysThatTheMaskHidesMayHoldNanOrHaveNoPage) {
  constexpr int kRows = 70, kKeys = 201;
  for (const int mask_heads : {1, 4}) {
    CacheTrial trial({.heads = 4}, mixed_batch(), {.page_size = 1});
    trial.dense.sees = [=](const Place& at) {
      return at.key % 3 != 1 && at.key / 64 != 1 &&
             (at.key + at.row + at.head % mask_heads) % 5 < 3;
    };
    Array visible({1, mask_heads, kRows, kKeys}, DType::kBool);
    visible.fill([&](std::int64_t at) {
      const auto n = static_cast<int>(at);
      return trial.dense.sees({0, n / kKeys / kRows, n / kKeys % kRows, n % kKeys, 0});
    });
    trial.dense.options.mask = Mask::dense(visible.view());
    trial.check();
  }
}

TEST(CpuCache, ABadPageIsRefusedBeforeAnythingIsWritten) {
  // The first entry is only read, and the last only appended to.
  for (const int entry : {0, 2}) {
    CacheTrial trial({}, {{1, 3}, {1, 8}}, {.page_size = 4});
    trial.fill_cache();
    trial.table.set(3 + entry, 6);
    const std::vector<double> before = trial.k_cache.values();
    try {
      trial.run();
      ADD_FAILURE();
    } catch (const ValueError& error) {
      EXPECT_EQ(error.what(), "block_table: expected page ids from 0 to 5, got 6 at index " +
                                  std::to_string(entry) + " of sequence 1");
    }
    EXPECT_EQ(error_of(trial.k_cache.values(), before), 0);
  }
}

TEST(CpuCache, BatchInvariantBitsDependOnNeitherNeighboursNorThreads) {
  for (const int queries : {1, 40}) {
    const Sizes sizes{.heads = 4, .dim = 64};
    CacheTrial alone(sizes, {{queries, 2500}}, {.appends = false});
    CacheTrial beside(sizes, {{queries, 2500}, {1, 4000}, {300, 300}},
                      {.page_size = 7, .appends = false});
    const auto first_request = [&](CacheTrial& trial, int thread_count) {
      const ThreadCount threads(thread_count);
      for (Array* array : {&trial.dense.q, &trial.dense.k, &trial.dense.v}) {
        array->fill([](std::int64_t n) { return std::sin(static_cast<double>(n * n)); });
      }
      trial.batch_invariant = true;
      trial.fill_cache();
      std::vector<double> out = trial.run()["out"];
      out.resize(trial.dense.q_offsets[1] * sizes.heads * sizes.v_dim);
      return out;
    };
    const std::vector<double> expected = first_request(alone, 1);
    EXPECT_EQ(first_request(alone, 5), expected);
    EXPECT_EQ(first_request(beside, 3), expected);
  }
}

}  // namespace
}  // namespace attnkit::testing
