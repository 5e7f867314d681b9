// Attends to a prompt at once, then token by token through a KV cache, and compares the two.
#include <attnkit/attnkit.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

namespace {

constexpr std::int64_t kTokens = 200, kHeads = 4, kDim = 64, kPerToken = kHeads * kDim;

using Array = std::vector<float>;

Array random_array(std::mt19937& generator) {
  Array values(kTokens * kPerToken);
  std::ranges::generate(values, [&] { return std::normal_distribution<float>()(generator); });
  return values;
}

/// `count` tokens from `first` on, as [batch, seq, heads, dim].
attnkit::TensorView tokens(Array& array, std::int64_t first = 0, std::int64_t count = kTokens) {
  return attnkit::TensorView::contiguous(&array[first * kPerToken], attnkit::DType::kFloat32,
                                         {1, count, kHeads, kDim});
}

}  // namespace

int main() {
  std::mt19937 generator(std::random_device{}());
  Array q = random_array(generator), k = random_array(generator), v = random_array(generator);
  const attnkit::Mask window = attnkit::Mask::window(63);

  Array at_once(q.size());
  const attnkit::AttentionInputs prompt{tokens(q), tokens(k), tokens(v)};
  std::cout << attnkit::explain(prompt, {.mask = window}) << '\n';
  attnkit::attention(prompt, {tokens(at_once)}, {.mask = window});

  Array stepwise(q.size()), k_cache(k.size()), v_cache(v.size());
  std::int64_t length = 0;
  const attnkit::KvCache cache{
      .k = tokens(k_cache),
      .v = tokens(v_cache),
      .lengths = attnkit::TensorView::contiguous(&length, attnkit::DType::kInt64, {1})};
  for (; length < kTokens; ++length) {
    const auto next = [&](Array& array) { return tokens(array, length, 1); };
    attnkit::attention_with_cache({next(q), next(k), next(v)}, cache, {next(stepwise)},
                                  {.mask = window});
  }

  const bool agree = std::ranges::equal(at_once, stepwise,
                                        [](float a, float b) { return std::abs(a - b) < 1e-4F; });
  std::cout << (agree ? "decoding agrees with the prompt's attention\n" : "the results differ\n");
  return agree ? 0 : 1;
}
