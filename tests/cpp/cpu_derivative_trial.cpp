#include "cpu_derivative_trial.h"

#include <gtest/gtest.h>

namespace attnkit::testing {
namespace {

Shape shape_of(const Array& array) {
  const TensorView& view = array.view();
  return {view.shape.begin(), view.shape.begin() + view.rank};
}

std::map<std::string, Array*> inputs_of(Trial& trial) {
  std::map<std::string, Array*> inputs{{"q", &trial.q}, {"k", &trial.k}, {"v", &trial.v}};
  if (trial.bias) inputs["bias"] = &*trial.bias;
  if (trial.sinks) inputs["sinks"] = &*trial.sinks;
  return inputs;
}

/// The reference, so far along the tangents.
Outcome reference_at(double distance, Trial trial, const std::map<std::string, Array>& tangents) {
  for (const auto& [name, tangent] : tangents) {
    Array& input = *inputs_of(trial).at(name);
    const std::vector<double> start = input.values(), direction = tangent.values();
    input = Array(shape_of(input), DType::kFloat64);
    input.fill([&](std::int64_t n) { return start[n] + distance * direction[n]; });
  }
  return trial.reference();
}

}  // namespace

DerivativeTrial::DerivativeTrial(Trial& of) : trial(of) {
  for (const auto& [name, input] : inputs_of(trial)) {
    Array tangent(shape_of(*input), input->view().dtype, trial.sizes.layout);
    tangents.emplace(name, tangent.randomise(trial.random));
  }
}

Outcome DerivativeTrial::run() const {
  std::map<std::string, Array> arrays;
  const auto make = [&](const char* name, const Array& like) {
    const Array array(shape_of(like), like.view().dtype, trial.sizes.layout);
    return arrays.emplace(name, array).first->second.view();
  };
  const auto tangent = [&](const char* name) {
    return tangents.contains(name) ? OptionalTensor(tangents.at(name).view()) : std::nullopt;
  };
  const DType lse_dtype = trial.d_lse.view().dtype;
  Shape pairs = shape_of(trial.d_lse);
  pairs.push_back(2);
  const Array out(shape_of(trial.d_out), trial.sizes.dtype);
  const Array lse(shape_of(trial.d_lse), lse_dtype), lse_terms(pairs, lse_dtype);

  const AttentionInputs inputs{trial.q.view(), trial.k.view(), trial.v.view()};
  AttentionResults results{out.view(), lse.view()};
  if (saves_lse_terms) results.lse_terms = lse_terms.view();
  const InputTangents direction{tangent("q"), tangent("k"), tangent("v"), tangent("bias"),
                                tangent("sinks")};
  const ResultTangents of_results{make("out", out), make("lse", lse)};
  InputGradients products{make("dq", trial.q), make("dk", trial.k), make("dv", trial.v)};
  if (trial.v.view().data == trial.k.view().data) {
    products.dv = products.dk;
    products.dv.shape = trial.v.view().shape;
    arrays.erase("dv");
  }
  if (trial.bias) products.d_bias = make("d_bias", *trial.bias);
  if (trial.sinks) products.d_sinks = make("d_sinks", *trial.sinks);

  attention(inputs, results, trial.options);
  attention_jvp(inputs, results, direction, of_results, trial.options);
  attention_hvp(inputs, results, {trial.d_out.view(), trial.d_lse.view()}, direction, of_results,
                products, trial.options);
  Outcome outcome;
  for (const auto& [name, array] : arrays) outcome[name] = array.values();
  return outcome;
}

Outcome DerivativeTrial::reference() const {
  constexpr double kStep = 2e-6;
  Outcome slopes = reference_at(kStep, trial, tangents);
  for (const auto& [name, before] : reference_at(-kStep, trial, tangents)) {
    for (std::size_t n = 0; n < before.size(); ++n) {
      double& after = slopes[name][n];
      after = after == before[n] ? 0 : (after - before[n]) / (2 * kStep);  // lse may be -inf
    }
  }
  return slopes;
}

void DerivativeTrial::check(const Outcome& expected) const {
  constexpr double kErrorOfDifferences = 2e-8;
  on_each_instruction_set([&] {
    for (const auto& [name, values] : run()) {
      const DType dtype = name == "lse" ? trial.d_lse.view().dtype : trial.sizes.dtype;
      EXPECT_LE(error_of(values, expected.at(name)), tolerance_of(dtype) + kErrorOfDifferences)
          << name;
    }
  });
}

}  // namespace attnkit::testing
