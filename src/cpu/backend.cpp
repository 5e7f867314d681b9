#include "core/backend.h"

#include <cstring>
#include <limits>

#include "core/checks.h"
#include "core/mask/lowering.h"
#include "cpu/instruction_set.h"
#include "cpu/key_source.h"
#include "cpu/operations.h"
#include "cpu/pages.h"
#include "cpu/visibility.h"

namespace attnkit {
namespace cpu {
namespace {

/// Fills the tokens of a packed array that lie before the first sequence or after the last.
void fill_unused_tokens(const TensorView& array, const TensorView& cu_seqlens, double value,
                        const Context& context) {
  const TokenOffsets offsets{cu_seqlens.data, cu_seqlens.dtype, cu_seqlens.strides[0]};
  const auto last = static_cast<int>(cu_seqlens.shape[0] - 1);
  fill(slice(array, 1, 0, offsets[0]), value, context);
  fill(slice(array, 1, offsets[last], array.shape[1]), value, context);
}

void fill_unused_results(const AttentionProblem& problem, const ForwardArrays& arrays,
                         const Context& context) {
  if (!problem.packing) return;
  const TensorView& cu_seqlens = problem.packing->cu_seqlens_q;
  fill_unused_tokens(arrays.out, cu_seqlens, 0, context);
  constexpr double kEmpty = -std::numeric_limits<double>::infinity();
  for (const auto result : ForwardArrays::kRowResults) {
    if (const auto& array = arrays.*result) fill_unused_tokens(*array, cu_seqlens, kEmpty, context);
  }
  if (arrays.lse_terms) {
    fill_unused_tokens(slice(*arrays.lse_terms, 3, 0, 1), cu_seqlens, 0, context);
    fill_unused_tokens(slice(*arrays.lse_terms, 3, 1, 2), cu_seqlens, kEmpty, context);
  }
}

std::string products_of(const AttentionProblem& problem, const KeySource& source) {
  int in_place = 0, tiled = 0;
  for (const Unit& unit : units_of(problem, source.sequences, problem.kv_heads())) {
    if (unit.kv_head == 0 && unit.rows() > 0) ++(unit.in_place ? in_place : tiled);
  }
  const bool on_matrix_unit = chosen_instruction_set().matrix_unit_for(problem.q.dtype) != nullptr;
  std::string tiles = on_matrix_unit ? "tiles with bf16 products" : "tiles";
  if (in_place == 0) return tiles;
  std::string decode = "decode, reading keys in place";
  if (tiled == 0) return decode;
  return decode + ", for " + std::to_string(in_place) + " of " + std::to_string(in_place + tiled) +
         " sequences and " + tiles + " for the rest";
}

std::string describe(const AttentionProblem& problem, const std::string& method,
                     const Context& context) {
  const std::string chosen(chosen_instruction_set().name);
  const std::string fastest(fastest_instruction_set().name);
  std::string text = "cpu " + chosen + ": " + method + "; " +
                     (problem.fp64_arithmetic ? "fp64" : "fp32") +
                     " arithmetic, threads: " + std::to_string(num_threads(context));
  if (chosen != fastest) text += "; forced by ATTNKIT_CPU_ISA, " + fastest + " is faster";
  return text;
}

bool needs_fp64(const MergeProblem& problem) {
  const Partial& part = problem.parts.front();
  return part.out.dtype == DType::kFloat64 || part.lse.dtype == DType::kFloat64;
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] std::string inventory() const override {
    return text("compiler\t", __VERSION__, "\ninstruction set\t", chosen_instruction_set().name,
                "\nthreads\t", num_threads(), "\n");
  }

  void attention(const AttentionProblem& problem, const ForwardArrays& arrays,
                 const Context& context) const override {
    map_pages({arrays.out}, context);
    (problem.fp64_arithmetic ? forward<double> : forward<float>)(problem, arrays, context);
    fill_unused_results(problem, arrays, context);
  }

  void attention_backward(const AttentionProblem& problem, const BackwardArrays& arrays,
                          const Context& context) const override {
    map_pages({arrays.dq, arrays.dk, arrays.dv}, context);
    (problem.fp64_arithmetic ? backward<double> : backward<float>)(problem, arrays, context);
    if (!problem.packing) return;
    fill_unused_tokens(arrays.dq, problem.packing->cu_seqlens_q, 0, context);
    fill_unused_tokens(arrays.dk, problem.packing->cu_seqlens_k, 0, context);
    fill_unused_tokens(arrays.dv, problem.packing->cu_seqlens_k, 0, context);
  }

  void attention_with_cache(const CacheProblem& problem, const ForwardArrays& arrays,
                            const Context& context) const override {
    const bool fp64 = problem.attention.fp64_arithmetic;
    (fp64 ? append_and_attend<double> : append_and_attend<float>)(problem, arrays, context);
    fill_unused_results(problem.attention, arrays, context);
  }

  void mla_attention(const MlaProblem& problem, const ForwardArrays& arrays,
                     const Context& context) const override {
    const bool fp64 = problem.attention.fp64_arithmetic;
    (fp64 ? absorb_and_attend<double> : absorb_and_attend<float>)(problem, arrays, context);
    fill_unused_results(problem.attention, arrays, context);
  }

  void linear_attention(const LinearProblem& problem, const LinearArrays& arrays,
                        const Context& context) const override {
    const bool fp64 = problem.attention.fp64_arithmetic;
    map_pages({arrays.out}, context);
    (fp64 ? linear_forward<double> : linear_forward<float>)(problem, arrays, context);
    fill_unused_results(problem.attention, {arrays.out}, context);
  }

  void linear_attention_backward(const LinearProblem& problem, const LinearBackwardArrays& arrays,
                                 const Context& context) const override {
    const bool fp64 = problem.attention.fp64_arithmetic;
    map_pages({arrays.dq, arrays.dk, arrays.dv}, context);
    (fp64 ? linear_backward<double> : linear_backward<float>)(problem, arrays, context);
    const auto& packing = problem.attention.packing;
    if (!packing) return;
    for (const OptionalTensor& gradient :
         {{arrays.dq}, {arrays.dk}, {arrays.dv}, arrays.d_log_gate}) {
      if (gradient) fill_unused_tokens(*gradient, packing->cu_seqlens_q, 0, context);
    }
  }

  void linear_attention_decode(const LinearStepProblem& problem, const TensorView& out,
                               const Context& context) const override {
    const bool fp64 = problem.tokens.attention.fp64_arithmetic;
    (fp64 ? linear_step<double> : linear_step<float>)(problem, out, context);
  }

  void plan_mask(const AttentionProblem& problem, const Context& context) const override {
    fill_mask_tables(lower_mask(problem), context);
  }

  void merge(const MergeProblem& problem, const Partial& merged,
             const Context& context) const override {
    const auto run = needs_fp64(problem) ? cpu::merge<double> : cpu::merge<float>;
    run(problem.parts, {merged.out, merged.lse}, context);
  }

  void merge_backward(const MergeProblem& problem, const Partial& d_merged,
                      std::span<const Partial> d_parts, const Context& context) const override {
    const auto run = needs_fp64(problem) ? cpu::merge_backward<double> : cpu::merge_backward<float>;
    run(problem.parts, d_merged, d_parts, context);
  }

  [[nodiscard]] std::string explain(const AttentionProblem& problem,
                                    const Context& context) const override {
    return describe(problem, products_of(problem, KeySource(problem)), context);
  }

  [[nodiscard]] std::string explain(const CacheProblem& problem,
                                    const Context& context) const override {
    return describe(problem.attention, products_of(problem.attention, KeySource(problem)), context);
  }

  [[nodiscard]] std::string explain(const MlaProblem& problem,
                                    const Context& context) const override {
    return explain(problem.attention, context);
  }

  [[nodiscard]] std::string explain(const LinearProblem& problem,
                                    const Context& context) const override {
    return describe(problem.attention, "chunked scan", context);
  }

  void copy_bytes(void* to, const void* from, std::size_t bytes, Device /*device*/,
                  const Context& /*context*/) const override {
    std::memcpy(to, from, bytes);
  }

  [[nodiscard]] std::vector<std::int64_t> read_indices(const TensorView& indices,
                                                       const Context& /*context*/) const override {
    std::vector<std::int64_t> values(indices.elements());
    for (std::int64_t at = 0; at < std::ssize(values); ++at) {
      Index index{};
      std::int64_t rest = at;
      for (int axis = indices.rank - 1; axis >= 0; --axis) {
        index[axis] = rest % indices.shape[axis];
        rest /= indices.shape[axis];
      }
      values[at] = read_index(indices.data, indices.dtype, offset_of(indices, index));
    }
    return values;
  }
};

}  // namespace
}  // namespace cpu

const Backend& cpu_backend() {
  static const cpu::CpuBackend kBackend;
  return kBackend;
}

}  // namespace attnkit
