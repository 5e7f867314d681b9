#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>

#include "cpu/pages.h"

#ifdef MADV_POPULATE_WRITE
namespace attnkit::cpu {
namespace {

class CpuPages : public ::testing::Test {
 protected:
  static constexpr std::int64_t kBytes = 8 << 20, kFloats = kBytes / sizeof(float);

  void SetUp() override {
    if (madvise(memory, 1, MADV_POPULATE_WRITE) != 0) GTEST_SKIP() << "needs Linux 5.14";
  }
  void TearDown() override { munmap(memory, kBytes); }

  [[nodiscard]] bool middle_is_mapped() const {
    unsigned char flags = 0;
    EXPECT_EQ(mincore(memory + kFloats / 2, 1, &flags), 0);
    return (flags & 1) != 0;
  }

  float* memory = static_cast<float*>(
      mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

TEST_F(CpuPages, AFreshArrayIsMappedAndKeepsItsValues) {
  memory[kFloats - 5000] = 3;
  EXPECT_FALSE(middle_is_mapped());
  map_pages({TensorView::contiguous(memory + 1, DType::kFloat32, {kFloats - 1})}, {});
  EXPECT_TRUE(middle_is_mapped());
  EXPECT_EQ(memory[kFloats - 5000], 3);
  EXPECT_EQ(std::count(memory, memory + kFloats, 0.0F), kFloats - 1);
}

TEST_F(CpuPages, AnArrayWithGapsTakesNoMemoryForThem) {
  TensorView rows = TensorView::contiguous(memory, DType::kFloat32, {2, kFloats / 3});
  rows.strides[0] = kFloats / 3 * 2;
  map_pages({rows}, {});
  EXPECT_FALSE(middle_is_mapped());
}

}  // namespace
}  // namespace attnkit::cpu
#endif
