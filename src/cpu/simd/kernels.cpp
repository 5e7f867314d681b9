// Compiled once for each instruction set, into the namespace that ATTNKIT_ISA names.
#include "cpu/kernels.h"

#include "cpu/simd/in_place.h"
#include "cpu/simd/linear.h"
#include "cpu/simd/modifiers.h"
#include "cpu/simd/products.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/transfer.h"

namespace attnkit::cpu::ATTNKIT_ISA {

template <class T>
constexpr TileKernels<T> kTileKernels = {
    .load_rows = load_rows<T>,
    .load_columns = load_columns<T>,
    .store_rows = store_rows<T>,
    .store_columns = store_columns<T>,
    .dot_keys = dot_keys<T>,
    .dot_columns = dot_columns<T>,
    .sum_over_keys = sum_over_keys<T>,
    .sum_over_rows = sum_over_rows<T>,
    .dot_keys_in_place = dot_keys_in_place<T>,
    .sum_over_keys_in_place = sum_over_keys_in_place<T>,
    .scale_rows = scale_rows<T>,
    .absorb = absorb<T>,
    .softmax_backward = softmax_backward<T>,
    .hide = hide<T>,
    .softcap = softcap<T>,
    .alibi = alibi<T>,
    .draw_dropout = draw_dropout<T>,
    .add = add<T>,
    .multiply = multiply<T>,
    .exponentiate = exponentiate<T>,
    .dot_earlier_keys = dot_earlier_keys<T>,
    .decay_scores = decay_scores<T>,
    .sum_over_earlier_keys = sum_over_earlier_keys<T>,
    .read_state = read_state<T>,
    .write_state = write_state<T>,
    .dot_rows = dot_rows<T>,
    .add_scaled_rows = add_scaled_rows<T>,
    .step_state = step_state<T>,
};

constinit const KernelSet kKernels = {kTileKernels<float>, kTileKernels<double>};

}  // namespace attnkit::cpu::ATTNKIT_ISA
