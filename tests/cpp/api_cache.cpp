// Calls on a KV cache through the public C++ API, and the index checks that a GPU call gets.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <string>

#include "attnkit/attnkit.h"
#include "core/describe.h"
#include "core/index_checks.h"

namespace attnkit {
namespace {

/// One sequence in pages 2 and 0, which hold two tokens each. It has the values 3 and 9, and
/// appends 6 and 12. All scores are equal.
class CacheApi : public testing::Test {
 protected:
  using Tokens = std::array<float, 2>;
  using Pages = std::array<float, 6>;

  void TearDown() override { unsetenv("ATTNKIT_CHECK"); }

  TensorView view(void* data, std::int64_t batch) const {
    return TensorView::contiguous(data, DType::kFloat32, {batch, 2, 1, 1}, device_);
  }
  CacheInputs inputs() {
    return {view(zeros_.data(), 1), view(zeros_.data(), 1), view(new_values_.data(), 1)};
  }
  KvCache cache() {
    return {view(keys_.data(), 3), view(values_.data(), 3),
            TensorView::contiguous(&length_, DType::kInt32, {1}, device_),
            TensorView::contiguous(table_.data(), DType::kInt32, {1, 2}, device_)};
  }
  void run(const CacheOptions& options = {}) {
    attention_with_cache(inputs(), cache(), {view(out_.data(), 1)}, options);
  }

  /// The arrays only claim to be on a GPU, so the CPU backend can read them.
  std::string complaint_on_a_gpu(const CacheOptions& options = {}, bool append = true) {
    device_ = {Device::Kind::kCuda};
    const CacheInputs given = append ? inputs() : CacheInputs{inputs().q};
    try {
      check_index_values(describe(given, cache(), options), *cpu_backend({}));
    } catch (const ValueError& error) {
      return error.what();
    }
    return "";
  }

  Device device_;
  Tokens zeros_{}, new_values_{6, 12}, out_{};
  Pages keys_{}, values_{-1, -1, -1, -1, 3, 9};
  std::int32_t length_ = 2;
  std::array<std::int32_t, 2> table_{2, 0};
};

TEST_F(CacheApi, AppendsAndThenAttendsCausally) {
  run();
  EXPECT_EQ(values_, (Pages{6, 12, -1, -1, 3, 9}));
  EXPECT_EQ(length_, 2);
  EXPECT_FLOAT_EQ(out_[0], 6);
  EXPECT_FLOAT_EQ(out_[1], 7.5);
}

TEST_F(CacheApi, AWriteFillsItsSlotsOrRefusesThemAll) {
  std::array<std::int64_t, 2> slots{3, 6};
  const auto tokens = TensorView::contiguous(new_values_.data(), DType::kFloat32, {2, 1, 1});
  const auto write = [&] {
    write_cache({cache().k, cache().v},
                {tokens, tokens, TensorView::contiguous(slots.data(), DType::kInt64, {2})});
  };
  EXPECT_THROW(write(), ValueError);
  EXPECT_EQ(keys_, Pages{});
  slots = {-1, 3};
  write();
  EXPECT_EQ(keys_, (Pages{0, 0, 0, 12, 0, 0}));
  EXPECT_EQ(values_, (Pages{-1, -1, -1, 12, 3, 9}));
}

TEST_F(CacheApi, ATreeHidesSiblings) {
  std::array<bool, 4> visible{true, false, false, true};
  run({.mask = Mask::tree(TensorView::contiguous(visible.data(), DType::kBool, {2, 2}))});
  EXPECT_FLOAT_EQ(out_[0], 6);
  EXPECT_FLOAT_EQ(out_[1], 8);
}

TEST_F(CacheApi, AFullCacheIsRefusedWithNothingWritten) {
  length_ = 3;
  const Pages before = values_;
  EXPECT_THROW(run(), ValueError);
  EXPECT_EQ(values_, before);
}

TEST_F(CacheApi, ArraysThatOverlapACacheAreRefusedWithNothingWritten) {
  const Pages before = values_;
  KvCache same = cache();
  same.k = same.v;
  const TensorView out = view(out_.data(), 1), inside = view(&values_[3], 1);
  EXPECT_THROW(attention_with_cache(inputs(), same, {out}), ValueError);
  EXPECT_THROW(attention_with_cache({inputs().q, inside, inputs().v}, cache(), {out}), ValueError);
  EXPECT_THROW(attention_with_cache(inputs(), cache(), {inside}), ValueError);
  EXPECT_EQ(values_, before);
}

TEST_F(CacheApi, APageNamedTwiceIsRefusedWithNothingWritten) {
  table_[1] = table_[0];
  const Pages before = values_;
  EXPECT_THROW(run(), ValueError);
  EXPECT_EQ(values_, before);
  setenv("ATTNKIT_CHECK", "1", 1);
  EXPECT_EQ(complaint_on_a_gpu(),
            "block_table: expected each new token to have a slot of its own, got page 2 at index 1 "
            "of sequence 0, which appends to a slot that sequence 0 uses at index 0");
}

TEST_F(CacheApi, APrefixNeedsAnExplicitCausal) {
  std::int32_t prefix = 4;
  const Mask mask = Mask::prefix_lm(TensorView::contiguous(&prefix, DType::kInt32, {1}));
  EXPECT_THROW(run({.mask = mask}), ValueError);
  run({.causal = false, .mask = mask});
  EXPECT_FLOAT_EQ(out_[0], 7.5);
}

TEST_F(CacheApi, ExplainNamesTheKernel) {
  EXPECT_TRUE(explain(inputs(), cache()).starts_with("cpu"));
}

TEST_F(CacheApi, GpuIndicesAreCheckedOnlyOnRequest) {
  length_ = -1;
  setenv("ATTNKIT_CHECK", "0", 1);
  EXPECT_EQ(complaint_on_a_gpu(), "");
  setenv("ATTNKIT_CHECK", "1", 1);
  EXPECT_EQ(complaint_on_a_gpu(),
            "cache_lens: expected lengths of at least 0, got -1 in sequence 0");
}

TEST_F(CacheApi, GpuPagesAreCheckedInsideTheBand) {
  setenv("ATTNKIT_CHECK", "1", 1);
  table_[0] = 3;
  EXPECT_EQ(complaint_on_a_gpu({.mask = Mask::window(1)}),
            "block_table: expected page ids from 0 to 2, got 3 at index 0 of sequence 0");
  EXPECT_EQ(complaint_on_a_gpu({.mask = Mask::window(0)}), "");
  EXPECT_EQ(complaint_on_a_gpu({.mask = Mask::window(0) | Mask::window(0)}), "");
}

TEST_F(CacheApi, GpuPagesAreCheckedWhereTokensAreAppended) {
  setenv("ATTNKIT_CHECK", "1", 1);
  table_[1] = -1;
  const CacheOptions earlier_keys{.mask = Mask::window(std::nullopt, -2)};
  EXPECT_TRUE(complaint_on_a_gpu(earlier_keys).starts_with("block_table"));
  EXPECT_EQ(complaint_on_a_gpu({}, false), "");
}

}  // namespace
}  // namespace attnkit
