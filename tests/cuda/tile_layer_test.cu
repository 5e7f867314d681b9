// Proves descriptors, swizzles and fragment layouts with small products. The entries are small
// integers, so every result is exact and one misplaced element fails.
#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "cuda/runtime/queue.h"
#include "cuda/sm90/tile/tma.cuh"
#include "cuda/sm90/tile/wgmma.cuh"

namespace attnkit::gpu::sm90 {
namespace {

constexpr int kSide = 128;

enum class Form { kRowsByRows, kColumnsByColumns, kRegistersByColumns, kThroughSharedMemory };

template <class Element>
struct Shared {
  SharedTile<Element, kSide, kSide> a, b, staged;
  Ring<1> ring;
};

template <class Element>
__global__ void product_kernel(const __grid_constant__ TensorMap map, Sequence of_a, Sequence of_b,
                               Form form, float* wide, Element* narrowed) {
  extern __shared__ __align__(kSwizzleBytes) char memory[];
  auto& shared = *reinterpret_cast<Shared<Element>*>(memory);
  const int warp = threadIdx.x / kWarpSize, first = warp / kWarpsPerGroup * kRowsPerGroup;
  if (threadIdx.x == 0) shared.ring.init(1, 1);
  fence_proxy_async();
  __syncthreads();
  if (warp == 0) {
    RingWriter(shared.ring).fill(2 * sizeof(shared.a), [&](int, Mbarrier& done) {
      TmaRows(map, of_a, Axis::kQueries, 0).load_async(shared.a, 0, done);
      TmaRows(map, of_b, Axis::kQueries, 0).load_async(shared.b, 0, done);
    });
  }
  RingReader(shared.ring).acquire();

  Accumulator<kSide> result;
  wgmma(result, shared.a.template rows<64>(first), shared.b.rows());
  wgmma_wait<0>(result);
  auto operand = narrow<Element>(result);
  shared.staged.store(warp * kRowsPerWarp, operand);
  fence_proxy_async();
  __syncthreads();
  store_rows(operand, [&](int half) {
    return narrowed + (warp * kRowsPerWarp + thread_row() + 8 * half) * kSide;
  });

  if (form == Form::kColumnsByColumns) {
    wgmma(result, shared.a.template columns<64>(first), shared.b.columns());
    wgmma_wait<0>(result);
  } else if (form == Form::kRegistersByColumns) {
    result = {};
    wgmma_add(result, operand, shared.b.columns());
    wgmma_wait<0>(result);
  } else if (form == Form::kThroughSharedMemory) {
    wgmma(result, shared.staged.template columns<64>(first), shared.a.columns());
    wgmma_wait<0>(result);
  }
  result.for_each([&](float value, int half, int column) {
    wide[(warp * kRowsPerWarp + thread_row() + 8 * half) * kSide + thread_column() + column] =
        value;
  });
}

using Matrix = std::vector<float>;

Matrix product(const Matrix& a, bool transpose_a, const Matrix& b, bool transpose_b) {
  Matrix result(kSide * kSide);
  for (int i = 0; i < kSide; ++i) {
    for (int j = 0; j < kSide; ++j) {
      for (int n = 0; n < kSide; ++n) {
        result[i * kSide + j] += a[transpose_a ? n * kSide + i : i * kSide + n] *
                                 b[transpose_b ? j * kSide + n : n * kSide + j];
      }
    }
  }
  return result;
}

template <class Element>
class TileLayer : public testing::Test {
 protected:
  void SetUp() override {
    cudaDeviceProp device{};
    if (cudaGetDeviceProperties(&device, 0) != cudaSuccess || device.major != 9) {
      GTEST_SKIP() << "needs a Hopper GPU";
    }
  }

  /// Takes a and b from one array: as two batch entries, or as packed sequences, the first short.
  void expect_exact(Form form, bool packed = false) {
    const int a_rows = packed ? 77 : kSide;
    std::mt19937 random(std::random_device{}());
    Matrix a(kSide * kSide), b(kSide * kSide);
    std::vector<Element> stored;
    const auto draw = [&](float& value) { stored.emplace_back(value = random() % 3 - 1.0F); };
    std::for_each_n(a.begin(), a_rows * kSide, draw);
    std::for_each(b.begin(), b.end(), draw);

    const Context context;
    Queue queue({Device::Kind::kCuda}, context);
    auto* input = queue.scratch<Element>(stored.size());
    auto* wide = queue.zeroed_scratch<float>(a.size());
    auto* narrowed = queue.zeroed_scratch<Element>(a.size());
    cudaMemcpy(input, stored.data(), stored.size() * sizeof(Element), cudaMemcpyDefault);
    const TensorView view = TensorView::contiguous(
        input, DType::kFloat16, {packed ? 1 : 2, packed ? a_rows + kSide : kSide, 1, kSide});
    queue.launch(product_kernel<Element>, {1, 2 * kThreadsPerGroup, sizeof(Shared<Element>)},
                 make_tensor_map(view, packed, kSide), Sequence{0, 0, a_rows},
                 Sequence{1, packed ? a_rows : 0, kSide}, form, wide, narrowed);

    Matrix result(a.size());
    ASSERT_EQ(cudaMemcpy(result.data(), wide, a.size() * 4, cudaMemcpyDefault), cudaSuccess);
    ASSERT_EQ(cudaMemcpy(stored.data(), narrowed, a.size() * 2, cudaMemcpyDefault), cudaSuccess);
    const Matrix scores = product(a, false, b, true);
    const Matrix expected[] = {scores, product(a, true, b, false), product(scores, false, b, false),
                               product(scores, true, a, false)};
    EXPECT_EQ(result, expected[static_cast<int>(form)]);
    EXPECT_EQ(Matrix(stored.begin(), stored.begin() + a.size()), scores);
  }
};

using Elements = testing::Types<__half, __nv_bfloat16>;
TYPED_TEST_SUITE(TileLayer, Elements);

TYPED_TEST(TileLayer, MultipliesRowsByRows) { this->expect_exact(Form::kRowsByRows); }
TYPED_TEST(TileLayer, MultipliesTransposedTiles) { this->expect_exact(Form::kColumnsByColumns); }
TYPED_TEST(TileLayer, FeedsAResultFromRegisters) { this->expect_exact(Form::kRegistersByColumns); }
TYPED_TEST(TileLayer, FeedsAResultThroughMemory) { this->expect_exact(Form::kThroughSharedMemory); }
TYPED_TEST(TileLayer, ReadsZerosPastAPackedSequence) {
  this->expect_exact(Form::kRowsByRows, true);
}

}  // namespace
}  // namespace attnkit::gpu::sm90
