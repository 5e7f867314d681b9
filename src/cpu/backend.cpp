#include "core/backend.h"

#include <cstring>
#include <limits>

#include "core/checks.h"
#include "core/mask/lowering.h"
#include "cpu/cache.h"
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

void fill_unused_gradients(const AttentionProblem& problem, const BackwardArrays& arrays,
                           const Context& context) {
  if (!problem.packing) return;
  fill_unused_tokens(arrays.dq, problem.packing->cu_seqlens_q, 0, context);
  fill_unused_tokens(arrays.dk, problem.packing->cu_seqlens_k, 0, context);
  fill_unused_tokens(arrays.dv, problem.packing->cu_seqlens_k, 0, context);
}

std::string tiles_of(const AttentionProblem& problem) {
  const bool on_matrix_unit = chosen_instruction_set().matrix_unit_for(problem.q.dtype) != nullptr;
  return on_matrix_unit ? "tiles with bf16 products" : "tiles";
}

std::string products_of(const AttentionProblem& problem, const KeySource& source) {
  int in_place = 0, tiled = 0;
  for (const Unit& unit :
       units_of(problem, source.sequences, source.gathering, problem.kv_heads())) {
    if (unit.kv_head == 0 && unit.rows() > 0) ++(unit.in_place ? in_place : tiled);
  }
  std::string tiles = tiles_of(problem);
  if (const int heads = source.gathering.heads_per_list; heads > 0) {
    return text("gathers each query's keys for ", heads, heads > 1 ? " heads" : " head",
                " at once");
  }
  if (problem.selects()) tiles = "masked " + tiles + ", as the selection is dense";
  if (in_place == 0) return tiles;
  std::string decode = "decode, reading keys in place";
  if (tiled == 0) return decode;
  return decode + ", for " + std::to_string(in_place) + " of " + std::to_string(in_place + tiled) +
         " sequences and " + tiles + " for the rest";
}

/// `T` is the type of the arithmetic.
template <class T>
class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Context& context) : context_(context) {}

  void run(const AttentionProblem& problem, const ForwardArrays& arrays) override {
    map_pages({arrays.out}, context_);
    forward<T>(problem, arrays, context_);
    fill_unused_results(problem, arrays, context_);
  }

  void run(const AttentionProblem& problem, const BackwardArrays& arrays) override {
    map_pages({arrays.dq, arrays.dk, arrays.dv}, context_);
    backward<T>(problem, arrays, context_);
    fill_unused_gradients(problem, arrays, context_);
  }

  void run(const AttentionProblem& problem, const JvpArrays& arrays) override {
    map_pages({arrays.tangents.out}, context_);
    jvp<T>(problem, arrays, context_);
    if (!problem.packing) return;
    fill_unused_tokens(arrays.tangents.out, problem.packing->cu_seqlens_q, 0, context_);
    fill_unused_tokens(arrays.tangents.lse, problem.packing->cu_seqlens_q, 0, context_);
  }

  void run(const AttentionProblem& problem, const HvpArrays& arrays) override {
    map_pages({arrays.backward.dq, arrays.backward.dk, arrays.backward.dv}, context_);
    hvp<T>(problem, arrays, context_);
    fill_unused_gradients(problem, arrays.backward, context_);
  }

  void run(const CacheProblem& problem, const ForwardArrays& arrays) override {
    append_and_attend<T>(problem, arrays, context_);
    fill_unused_results(problem.attention, arrays, context_);
  }

  void run(const CacheWriteProblem& problem) override { write_cache(problem, context_); }

  void run(const MlaProblem& problem, const ForwardArrays& arrays) override {
    absorb_and_attend<T>(problem, arrays, context_);
    fill_unused_results(problem.attention, arrays, context_);
  }

  void run(const LinearProblem& problem, const LinearArrays& arrays) override {
    map_pages({arrays.out}, context_);
    linear_forward<T>(problem, arrays, context_);
    fill_unused_results(problem.attention, {arrays.out}, context_);
  }

  void run(const LinearProblem& problem, const LinearBackwardArrays& arrays) override {
    map_pages({arrays.dq, arrays.dk, arrays.dv}, context_);
    linear_backward<T>(problem, arrays, context_);
    const auto& packing = problem.attention.packing;
    if (!packing) return;
    for (const OptionalTensor& gradient :
         {{arrays.dq}, {arrays.dk}, {arrays.dv}, arrays.d_log_gate, arrays.d_beta}) {
      if (gradient) fill_unused_tokens(*gradient, packing->cu_seqlens_q, 0, context_);
    }
  }

  void run(const LinearStepProblem& problem, const TensorView& out) override {
    linear_step<T>(problem, out, context_);
  }

  void run(const RotaryProblem& problem) override { rotary_step<T>(problem, context_); }

  void run(const TopKeysProblem& problem, const TensorView& out) override {
    map_pages({out}, context_);
    top_keys<T>(problem, out, context_);
  }

  void plan_mask(const AttentionProblem& problem) override {
    fill_mask_tables(lower_mask(problem), context_);
  }

  void merge(std::span<const Partial> parts, const Partial& merged) override {
    cpu::merge<T>(parts, {merged.out, merged.lse}, context_);
  }

  void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                      std::span<const Partial> d_parts) override {
    cpu::merge_backward<T>(parts, d_merged, d_parts, context_);
  }

  [[nodiscard]] std::string explain(const AttentionProblem& problem) const override {
    return describe(products_of(problem, KeySource(problem)));
  }

  [[nodiscard]] std::string explain(const CacheProblem& problem) const override {
    return describe(products_of(problem.attention, KeySource(problem)));
  }

  [[nodiscard]] std::string explain(const MlaProblem& problem) const override {
    return explain(problem.attention);
  }

  [[nodiscard]] std::string explain(const LinearProblem& problem) const override {
    return describe(text("chunked scan", problem.beta ? " of the delta rule" : "",
                         problem.gates_channels() ? ", with a gate for each channel" : ""));
  }

  [[nodiscard]] std::string explain(const TopKeysProblem& problem) const override {
    return describe(text("scores in ", tiles_of(problem.attention), ", then quickselect"));
  }

  void copy_bytes(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }

  [[nodiscard]] std::vector<std::int64_t> read_indices(const TensorView& indices) override {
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

 private:
  [[nodiscard]] std::string describe(std::string_view method) const {
    const std::string_view chosen = chosen_instruction_set().name;
    const std::string_view fastest = fastest_instruction_set().name;
    return text(
        "cpu ", chosen, ": ", method, "; fp", 8 * sizeof(T),
        " arithmetic, threads: ", num_threads(context_),
        chosen == fastest ? "" : text("; forced by ATTNKIT_CPU_ISA, ", fastest, " is faster"));
  }

  const Context& context_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<Backend> cpu_backend(const Context& context, bool fp64_arithmetic) {
  if (fp64_arithmetic) return std::make_unique<cpu::CpuBackend<double>>(context);
  return std::make_unique<cpu::CpuBackend<float>>(context);
}

std::string cpu_inventory() {
  return text("compiler\t", __VERSION__, "\ninstruction set\t", cpu::chosen_instruction_set().name,
              "\nthreads\t", num_threads(), "\n");
}

}  // namespace attnkit
