// Compiled once for each instruction set, into the namespace that ATTNKIT_ISA names.
#include "cpu/kernels.h"

#include "cpu/simd/in_place.h"
#include "cpu/simd/modifiers.h"
#include "cpu/simd/products.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/sums.h"
#include "cpu/simd/transfer.h"

namespace attnkit::cpu::ATTNKIT_ISA {

template <class T>
constexpr AttentionKernels<T> kAttentionKernels = {
    .flushes_subnormals = false,
    .begin = [] {},
    .end = [] {},
    .load_keys = [](const ArrayRows& from, KeyUse, Tile<T>* keys) { load_rows<T>(from, 1, keys); },
    .load_dotted =
        [](const ArrayRows& from, T factor, Tile<T>* columns) {
          load_columns(from, factor, columns);
          return T{1};
        },
    .load_summed = [](const ArrayRows& from, Tile<T>* rows) { load_rows<T>(from, 1, rows); },
    .dot_keys = dot_keys<T>,
    .dot_own_rows =
        [](const ArrayRows& rows, const Tile<T>* columns, Tile<T>* scratch, PerRow<T>& dots) {
          load_columns<T>(rows, 1, scratch);
          dot_columns(scratch, columns, rows.length, rows.count, dots);
        },
    .sum_over_keys = sum_over_keys<T>,
    .sum_over_rows = sum_over_rows<T>,
    .absorb = absorb<T>,
    .softmax_backward = softmax_backward<T>,
};

extern const LinearKernels<float> kLinearFp32;
extern const LinearKernels<double> kLinearFp64;

template <class T, const LinearKernels<T>* kLinear>
constexpr TileKernels<T> kTileKernels = {
    .attention = kAttentionKernels<T>,
    .load_rows = load_rows<T>,
    .load_columns = load_columns<T>,
    .store_rows = store_rows<T>,
    .store_columns = store_columns<T>,
    .dot_columns = dot_columns<T>,
    .dot_keys_in_place = dot_keys_in_place<T>,
    .sum_over_keys_in_place = sum_over_keys_in_place<T>,
    .scale_rows = scale_rows<T>,
    .scale_columns = scale_columns<T>,
    .carry = carry<T>,
    .is_finite = is_finite<T>,
    .add_rectified = add_rectified<T>,
    .add_up_keys = add_up_keys<T>,
    .exponentiate = exponentiate<T>,
    .hide = hide<T>,
    .softcap = softcap<T>,
    .alibi = alibi<T>,
    .draw_dropout = draw_dropout<T>,
    .scale = scale<T>,
    .lower = lower<T>,
    .add = add<T>,
    .multiply = multiply<T>,
    .add_products = add_products<T>,
    .linear = kLinear,
};

constinit const KernelSet kKernels = {kTileKernels<float, &kLinearFp32>,
                                      kTileKernels<double, &kLinearFp64>};

}  // namespace attnkit::cpu::ATTNKIT_ISA
