#include "cpu_trial.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "cpu/instruction_set.h"

namespace attnkit::testing {
namespace {

Array array_of(const Sizes& sizes, Shape shape, DType dtype) {
  if (!sizes.packed) shape.insert(shape.begin(), sizes.batch);
  return {shape, dtype, sizes.layout};
}

Array array_like(const Array& other, Layout layout) {
  const TensorView& view = other.view();
  return {Shape(view.shape.begin(), view.shape.begin() + view.rank), view.dtype, layout};
}

DType wide_dtype(const Sizes& sizes) {
  return sizes.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

}  // namespace

Trial::Trial(const Sizes& wanted)
    : sizes(wanted),
      q(array_of(sizes, {sizes.q_len, sizes.heads, sizes.dim}, sizes.dtype)),
      k(array_of(sizes, {sizes.k_len, sizes.kv_heads, sizes.dim}, sizes.dtype)),
      v(array_of(sizes, {sizes.k_len, sizes.kv_heads, sizes.v_dim}, sizes.dtype)),
      d_out(array_of(sizes, {sizes.q_len, sizes.heads, sizes.v_dim}, sizes.dtype)),
      d_lse(array_of(sizes, {sizes.q_len, sizes.heads}, wide_dtype(sizes))) {
  for (Array* array : {&q, &k, &v, &d_out, &d_lse}) array->randomise(random);
  for (int index = 0; index <= sizes.batch; ++index) {
    q_offsets.push_back(index * sizes.q_len);
    k_offsets.push_back(index * sizes.k_len);
  }
}

void Trial::pack(const std::vector<int>& q_starts, const std::vector<int>& k_starts) {
  q_offsets = q_starts;
  k_offsets = k_starts;
  options.cu_seqlens_q = cu_seqlens_q.emplace(Shape{std::ssize(q_starts)}, DType::kInt32)
                             .fill([&](std::int64_t n) { return q_starts[n]; })
                             .view();
  options.cu_seqlens_k = cu_seqlens_k.emplace(Shape{std::ssize(k_starts)}, DType::kInt64)
                             .fill([&](std::int64_t n) { return k_starts[n]; })
                             .view();
}

void Trial::add_bias(const Shape& shape) {
  options.bias = bias.emplace(shape, sizes.dtype, sizes.layout).randomise(random).view();
}

void Trial::add_alibi() {
  options.alibi_slopes = slopes.emplace(Shape{sizes.heads}, wide_dtype(sizes))
                             .fill([](std::int64_t head) { return 0.01 + 0.02 * double(head); })
                             .view();
}

void Trial::add_sinks() {
  options.sinks = sinks.emplace(Shape{sizes.heads}, wide_dtype(sizes)).randomise(random).view();
}

Outcome Trial::run(const Context& context) const {
  std::map<std::string, Array> arrays;
  const auto make = [&](const char* name, const Array& like) {
    return arrays.emplace(name, array_like(like, sizes.layout)).first->second.view();
  };
  const AttentionInputs inputs{q.view(), k.view(), v.view()};
  const AttentionResults results{make("out", d_out), make("lse", d_lse)};
  InputGradients gradients{make("dq", q), make("dk", k), make("dv", v)};
  if (bias) gradients.d_bias = make("d_bias", *bias);
  if (sinks) gradients.d_sinks = make("d_sinks", *sinks);
  attention(inputs, results, options, context);
  attention_backward(inputs, results, {d_out.view(), d_lse.view()}, gradients, options, context);
  Outcome outcome;
  for (const auto& [name, array] : arrays) outcome[name] = array.values();
  return outcome;
}

void Trial::check() const {
  const Outcome expected = reference();
  on_each_instruction_set([&] {
    for (const auto& [name, values] : run()) {
      const DType dtype = name == "lse" ? wide_dtype(sizes) : sizes.dtype;
      EXPECT_LE(error_of(values, expected.at(name)), tolerance_of(dtype)) << name;
    }
  });
}

void on_each_instruction_set(const std::function<void()>& test) {
  for (const char* name : {"generic", "avx2", "avx512", "amx"}) {
    SCOPED_TRACE(name);
    setenv("ATTNKIT_CPU_ISA", name, 1);
    test();
    if (cpu::fastest_instruction_set().name == name) break;
  }
  unsetenv("ATTNKIT_CPU_ISA");
}

}  // namespace attnkit::testing
