// Attention on AMX, for bf16 arrays. Everything else comes from the AVX-512 kernels.
#include "cpu/kernels.h"

#include "cpu/simd/amx/products.h"
#include "cpu/simd/softmax.h"

namespace attnkit::cpu::amx {
namespace {

/// For weights that will be rounded to bf16. Beside AMX's products, these steps take the longest.
struct LeanWeights {
  static constexpr int kKeysPerSum = kTileSize;

  /// Never fused with what follows: the largest score must equal the maximum exactly.
  static ATTNKIT_INLINE Vec<float> scaled(Vec<float> scores, float scale) {
    Vec<float> product = scores * scale;
    asm("" : "+v"(product));
    return product;
  }

  /// To 3e-6, which lse needs. It is exact for 0 and -inf.
  static ATTNKIT_INLINE Vec<float> exp(Vec<float> x) {
    const Vec<float> power = x * 1.44269504F;
    const Vec<float> f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    // The minimax fit of 2^f on [0, 1].
    const Vec<float> mantissa =
        (((0.013426683F * f + 0.052242476F) * f + 0.2412802F) * f + 0.69304484F) * f + 1;
    return _mm512_maskz_scalef_ps(0xFFFF, mantissa, power);
  }
};

void load_keys(const ArrayRows& from, KeyUse use, Tile<float>* keys) {
  if (use != KeyUse::kSums) pack_over_dim<Side::kLeft>(from, keys);
  if (use != KeyUse::kDots) pack_over_rows<Side::kLeft>(from, keys);
}

/// Scaling would round the elements again, so the whole factor is left for the scores.
float load_dotted(const ArrayRows& from, float factor, Tile<float>* columns) {
  pack_over_dim<Side::kRight>(from, columns);
  return factor;
}

}  // namespace

constinit const AttentionKernels<float> kAttention = {
    .flushes_subnormals = true,
    .begin = tmm::configure,
    .end = tmm::release,
    .load_keys = load_keys,
    .load_dotted = load_dotted,
    .load_summed = pack_over_rows<Side::kRight>,
    .dot_keys = dot_keys,
    .dot_own_rows = dot_own_rows,
    .sum_over_keys = sum_over_keys,
    .sum_over_rows = sum_over_rows,
    .absorb = absorb<float, LeanWeights>,
    .softmax_backward = softmax_backward<float, LeanWeights>,
};

}  // namespace attnkit::cpu::amx
