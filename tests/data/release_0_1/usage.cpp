// Every operation of release 0.1.0, as its users write them. It is compiled, never run.
#include <attnkit/attention.h>
#include <attnkit/attnkit.h>
#include <attnkit/cache.h>
#include <attnkit/context.h>
#include <attnkit/error.h>
#include <attnkit/linear.h>
#include <attnkit/mask.h>
#include <attnkit/merge.h>
#include <attnkit/mla.h>
#include <attnkit/tensor.h>

#include <stdexcept>
#include <type_traits>
#include <vector>

using namespace attnkit;

static_assert(std::is_base_of_v<std::invalid_argument, ValueError>);
static_assert(std::is_base_of_v<std::invalid_argument, TypeError>);
static_assert(std::is_base_of_v<std::runtime_error, Unsupported>);
static_assert(Mask::kMaxLeaves >= 16 && TensorView::kMaxRank >= 4);
static_assert(size_of(DType::kFloat16) == size_of(DType::kBFloat16));
static_assert(size_of(DType::kFloat32) == size_of(DType::kInt32));
static_assert(size_of(DType::kFloat64) == size_of(DType::kInt64));
static_assert(size_of(DType::kBool) == size_of(DType::kFloat8E4M3));

struct Pool : ThreadPool {
  int size() const override { return 1; }
  void run(int, const std::function<void(int)>& task) override { task(0); }
};

void use(void* data, std::int64_t n, double x, bool flag, std::uint64_t seed, OptionalTensor o) {
  TensorView t = TensorView::contiguous(data, DType::kFloat32, {2, n, 8, 64});
  t = TensorView::contiguous(data, DType::kFloat32, {t.elements()}, {Device::Kind::kCuda, 0});
  t = {data, DType::kFloat32, {Device::Kind::kCpu}, 2, {n, n}, {n, 1}};

  Pool pool;
  const Context context{data, [&](std::size_t) { return data; }, &pool};
  set_num_threads(num_threads() + num_threads(context));

  Mask mask = (Mask::causal() & Mask::causal(Alignment::kTopLeft)) | Mask::window(n);
  mask = Mask::window(std::nullopt, n, Alignment::kBottomRight) | Mask::ranges(t, t);
  mask = Mask::row_ends(t) | Mask::documents(t) | Mask::prefix_lm(t) | Mask::blocks(t, n);
  mask = Mask::dense(t) | Mask::tree(t);

  std::string text;
  const AttentionInputs inputs{t, t, t};
  const AttentionOptions options{flag, mask, x, x, o, o, o, x, seed, o, o, o, flag, flag, data};
  attention({t, t, t}, {t});
  attention({t, t, t}, {t}, {.causal = true});
  attention(inputs, {.out = t, .lse = o}, options, context);
  attention_backward({t, t, t}, {t, t}, {t}, {t, t, t});
  attention_backward(inputs, {t, o}, {t, o}, {t, t, t, o, o}, options, context);
  std::vector<char> plan(mask_plan_bytes(inputs, options));
  plan_mask(inputs, options, plan.data());
  plan_mask(inputs, options, plan.data(), context);
  text = explain(inputs) + explain(inputs, {.mask = mask}) + explain(inputs, options, context);

  const std::vector<Partial> parts{{t, t}, {.out = t, .lse = t}};
  merge(parts, {t, t});
  merge(parts, {t, t}, context);
  merge_backward(parts, {t, t}, parts);
  merge_backward(parts, {t, t}, parts, context);

  const KvCache cache{t, t, t, o, {x}, {.per_head = o}};
  const CacheOptions cache_options{flag, mask, x, x, o, o, o, flag};
  attention_with_cache({t}, {.k = t, .v = t, .lengths = t}, {t});
  attention_with_cache({t, t, t}, cache, {t}, {.causal = false, .mask = mask});
  attention_with_cache({t, o, o}, cache, {t, o}, cache_options, context);
  text = explain({t}, cache) + explain({t, o, o}, cache, cache_options, context);

  const MlaOptions mla_options{flag, mask, x, o, o, data};
  mla_attention({t, t, t, t}, {t});
  mla_attention({t, t, t, t, o, o}, {t, o}, mla_options, context);
  text = explain_mla({t, t, t, t}) + explain_mla({t, t, t, t}, mla_options, context);
  mla_decode(t, {t, t, n}, {t}, {.scale = x});
  mla_decode(t, {t, t, n, o}, {t, o}, {x, flag}, context);
  text = explain_mla_decode(t, {t, t, n}, {x}) + explain_mla_decode(t, {t, t, n}, {x}, context);

  linear_attention({t, t, t}, {t});
  linear_attention({t, t, t, o, o}, {t, o, o}, {o, x, o}, context);
  linear_attention_backward({t, t, t}, {t}, {t, t, t});
  linear_attention_backward({t, t, t}, {t, o}, {t, t, t, o, o, o}, {.scale = x}, context);
  text = explain_linear({t, t, t}) + explain_linear({t, t, t}, {o, x, o}, context);
  linear_attention_decode({t, t, t}, {t, t}, t);
  linear_attention_decode({t, t, t}, {t, t}, t, {x}, context);
}
