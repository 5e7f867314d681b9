// The arguments and the memory of attention_jvp and attention_hvp.
#include <gtest/gtest.h>

#include <string>

#include "attnkit/attnkit.h"
#include "cpu/scratch.h"
#include "cpu_allocations.h"
#include "cpu_trial.h"

namespace attnkit::testing {
namespace {

/// A valid call on one head, for a test to spoil.
struct Call {
  explicit Call(int tokens = 3) : length(tokens) { attention(inputs, results, options); }

  TensorView zeros(const Shape& shape, DType dtype = DType::kFloat32) {
    return arrays.emplace_back(shape, dtype).fill([](std::int64_t) { return 0; }).view();
  }
  TensorView rows() { return zeros({1, length, 1, 64}); }

  void jvp() const { attention_jvp(inputs, results, tangents, of_results, options); }
  void hvp() const {
    attention_hvp(inputs, results, upstream, tangents, of_results, products, options);
  }

  int length;
  std::vector<Array> arrays;
  AttentionOptions options{.mask = Mask::window(70)};
  AttentionInputs inputs{rows(), rows(), rows()};
  AttentionResults results{rows(), zeros({1, length, 1})};
  ResultGradients upstream{rows()};
  InputTangents tangents{rows(), rows(), rows()};
  ResultTangents of_results{rows(), zeros({1, length, 1})};
  InputGradients products{rows(), rows(), rows()};
};

using Function = void (Call::*)() const;

/// The argument that the error names, after `spoil(call)`.
template <class Error = ValueError>
std::string refused(Function function, auto spoil) {
  Call call;
  spoil(call);
  try {
    (call.*function)();
  } catch (const Error& error) {
    const std::string message = error.what();
    return message.substr(0, message.find(':'));
  }
  return "nothing";
}

TEST(DerivativesApi, TangentsAreLikeTheirArrays) {
  for (const Function function : {&Call::jvp, &Call::hvp}) {
    EXPECT_EQ(refused(function, [](Call&) {}), "nothing");
    EXPECT_EQ(refused(function, [](Call& c) { c.tangents.t_k = c.zeros({1, 2, 1, 64}); }), "t_k");
    EXPECT_EQ(refused<TypeError>(function,
                                 [](Call& c) {
                                   c.tangents.t_q = c.zeros({1, 3, 1, 64}, DType::kFloat16);
                                 }),
              "t_q");
    EXPECT_EQ(refused(function, [](Call& c) { c.tangents.t_bias = c.zeros({3}); }), "bias");
    EXPECT_EQ(refused(function, [](Call& c) { c.tangents.t_sinks = c.zeros({1}); }), "sinks");
    EXPECT_EQ(refused(function, [](Call& c) { c.of_results.t_lse = c.rows(); }), "t_lse");
    EXPECT_EQ(refused(function, [](Call& c) { c.results.lse.reset(); }), "lse");
  }
}

TEST(DerivativesApi, OnlyWhatIsWrittenMustNotOverlap) {
  const auto repeat_a_row = [](Call& call) { call.of_results.t_out.strides[1] = 0; };
  EXPECT_EQ(refused(&Call::jvp, repeat_a_row), "t_out");
  EXPECT_EQ(refused(&Call::hvp, repeat_a_row), "nothing");
  EXPECT_EQ(refused(&Call::hvp, [](Call& call) { call.products.dq.strides[1] = 0; }), "h_q");
  const auto reverse_h_k = [](Call& call) {
    call.products.dv.data = static_cast<float*>(call.products.dk.data) + 63;
    call.products.dv.strides[3] = -1;
  };
  EXPECT_EQ(refused(&Call::hvp, reverse_h_k), "h_v");
}

TEST(DerivativesApi, ScratchMemoryIsLinearInTheLength) {
  const ThreadCount threads(1);
  const Call call(16384);
  const std::size_t tiles = 2'000'000, one_input = call.inputs.k.elements() * sizeof(float);
  // The second derivatives keep the sums of h_k and h_v.
  for (const auto& [function, inputs] :
       {std::pair<Function, int>{&Call::jvp, 0}, {&Call::hvp, 2}}) {
    cpu::SpareMemory::of_process().clear();
    bytes_allocated = 0;
    (call.*function)();
    EXPECT_GT(bytes_allocated, 0);
    EXPECT_LE(bytes_allocated, tiles + inputs * one_input);
  }
}

}  // namespace
}  // namespace attnkit::testing
