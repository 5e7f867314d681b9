#include "cpu_cache_trial.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

namespace attnkit::testing {
namespace {

/// Packed queries have this many tokens outside every sequence, at each end.
constexpr int kUnusedTokens = 1;

Trial packed_trial(Sizes sizes, const std::vector<Request>& requests, bool appends) {
  std::vector<int> q_starts{kUnusedTokens}, k_starts{0};
  for (const auto [queries, cached] : requests) {
    q_starts.push_back(q_starts.back() + queries);
    k_starts.push_back(k_starts.back() + cached + (appends ? queries : 0));
  }
  sizes.packed = true;
  sizes.q_len = q_starts.back() + kUnusedTokens;
  sizes.k_len = k_starts.back();
  Trial trial(sizes);
  trial.pack(q_starts, k_starts);
  trial.options.causal = true;
  return trial;
}

int capacity_for(const std::vector<Request>& requests) {
  int longest = 1;
  for (const auto [queries, cached] : requests) longest = std::max(longest, queries + cached);
  return longest;
}

Array cache_array(const Sizes& sizes, const std::vector<Request>& requests, CacheLayout layout,
                  int dim) {
  const int page_size = layout.page_size > 0 ? layout.page_size : capacity_for(requests);
  const std::int64_t pages = std::ssize(requests) * ceil_div(capacity_for(requests), page_size);
  return {{pages, page_size, sizes.kv_heads, dim},
          layout.fp8 ? DType::kFloat8E4M3 : sizes.dtype,
          sizes.layout};
}

/// For element n of an array whose last axes are [kv_heads, dim].
float scale_at(const CacheScale& scale, const TensorView& array, std::int64_t n) {
  const std::int64_t head = n / array.shape[array.rank - 1] % array.shape[array.rank - 2];
  const float of_head = scale.per_head ? static_cast<const float*>(scale.per_head->data)[head] : 1;
  return static_cast<float>(scale.factor) * of_head;
}

/// What `values` stand for once an fp8 cache has stored them.
Array quantised(const Array& values, const CacheScale& scale) {
  const TensorView& view = values.view();
  const std::vector<double> exact = values.values();
  return Array({view.shape[0], view.shape[1], view.shape[2]}, DType::kFloat64)
      .fill([&](std::int64_t n) {
        const float factor = scale_at(scale, view, n);
        return double{from_float8(to_float8(static_cast<float>(exact[n]) / factor))} * factor;
      });
}

}  // namespace

CacheTrial::CacheTrial(const Sizes& sizes, const std::vector<Request>& requests, CacheLayout layout)
    : dense(packed_trial(sizes, requests, layout.appends)),
      k_cache(cache_array(sizes, requests, layout, sizes.dim)),
      v_cache(cache_array(sizes, requests, layout, sizes.v_dim)),
      table({std::ssize(requests), k_cache.view().shape[0] / std::ssize(requests)}, DType::kInt64,
            sizes.layout),
      requests_(requests),
      layout_(layout),
      lengths_({std::ssize(requests)}, DType::kInt32, sizes.layout),
      head_scales_({sizes.kv_heads}, DType::kFloat32),
      new_k_({dense.sizes.q_len, sizes.kv_heads, sizes.dim}, sizes.dtype, sizes.layout),
      new_v_({dense.sizes.q_len, sizes.kv_heads, sizes.v_dim}, sizes.dtype, sizes.layout) {
  lengths_.fill([&](std::int64_t n) { return requests[n].cached; });
  const auto take_last_tokens = [&](const Array& from, Array& to, int width) {
    const std::vector<double> values = from.values();
    for (std::size_t at = 0; layout.appends && at < requests.size(); ++at) {
      const int first = (dense.k_offsets[at] + requests[at].cached) * width;
      for (int n = 0; n < requests[at].queries * width; ++n) {
        to.set(dense.q_offsets[at] * width + n, values[first + n]);
      }
    }
  };
  take_last_tokens(dense.k, new_k_, sizes.kv_heads * sizes.dim);
  take_last_tokens(dense.v, new_v_, sizes.kv_heads * sizes.v_dim);
  if (!layout.fp8) return;
  head_scales_.fill([](std::int64_t head) { return 0.3 + 0.7 * static_cast<double>(head); });
  // The first head's largest values saturate.
  k_scale_ = {0.02, head_scales_.view()};
  v_scale_ = {0.7, head_scales_.view()};
  dense.k = quantised(dense.k, k_scale_);
  dense.v = quantised(dense.v, v_scale_);
}

bool CacheTrial::is_seen(int sequence, int key) const {
  const int queries = requests_[sequence].queries;
  const int keys = dense.k_offsets[sequence + 1] - dense.k_offsets[sequence];
  for (int head = 0; head < dense.sizes.heads; ++head) {
    for (int row = 0; row < queries; ++row) {
      const int position = row + keys - queries;
      if (dense.options.causal && key > position) continue;
      if (dense.sees({sequence, head, row, key, position})) return true;
    }
  }
  return false;
}

void CacheTrial::fill_cache() { fill_cache(false); }

void CacheTrial::fill_cache(bool with_new_tokens) {
  const std::int64_t page_size = k_cache.view().shape[1], entries = table.view().shape[1];
  std::vector<std::int64_t> pages(k_cache.view().shape[0]);
  std::iota(pages.begin(), pages.end(), 0);
  if (layout_.page_size > 0) std::ranges::shuffle(pages, std::mt19937{2});
  table.fill([](std::int64_t n) { return n % 2 == 0 ? -1 - n : n << 32; });

  const auto spread = [&](const Array& from, Array& cache, const CacheScale& scale) {
    const std::vector<double> values = from.values();
    const std::int64_t width = cache.view().shape[2] * cache.view().shape[3];
    cache.fill([](std::int64_t) { return NAN; });
    for (int sequence = 0; sequence < std::ssize(requests_); ++sequence) {
      const int first = dense.k_offsets[sequence];
      for (int key = 0; first + key < dense.k_offsets[sequence + 1]; ++key) {
        const bool is_new = key >= requests_[sequence].cached;
        if (!is_new && !is_seen(sequence, key)) continue;
        const std::int64_t entry = sequence * entries + key / page_size;
        table.set(entry, pages[entry]);
        for (std::int64_t n = 0; n < width && (with_new_tokens || !is_new); ++n) {
          cache.set((pages[entry] * page_size + key % page_size) * width + n,
                    values[(first + key) * width + n] / scale_at(scale, cache.view(), n));
        }
      }
    }
  };
  spread(dense.k, k_cache, k_scale_);
  spread(dense.v, v_cache, v_scale_);
}

Outcome CacheTrial::run() {
  const Sizes& sizes = dense.sizes;
  const Array out({sizes.q_len, sizes.heads, sizes.v_dim}, sizes.dtype, sizes.layout);
  const Array lse({sizes.q_len, sizes.heads}, dense.d_lse.view().dtype, sizes.layout);
  CacheInputs inputs{dense.q.view()};
  if (layout_.appends) inputs.k = new_k_.view(), inputs.v = new_v_.view();
  KvCache cache{k_cache.view(), v_cache.view(), lengths_.view(), {}, k_scale_, v_scale_};
  if (layout_.page_size > 0) cache.block_table = table.view();
  const AttentionOptions& options = dense.options;
  attention_with_cache(
      inputs, cache, {out.view(), lse.view()},
      {options.causal, options.mask, options.scale, options.softcap, options.alibi_slopes,
       options.sinks, options.cu_seqlens_q, batch_invariant});
  return {{"out", out.values()}, {"lse", lse.values()}};
}

void CacheTrial::check() {
  const Outcome expected = dense.reference();
  fill_cache(true);
  const std::vector<double> k_after = k_cache.values(), v_after = v_cache.values();
  on_each_instruction_set([&] {
    fill_cache();
    for (const auto& [name, values] : run()) {
      const DType dtype = name == "lse" ? dense.d_lse.view().dtype : dense.sizes.dtype;
      EXPECT_LE(error_of(values, expected.at(name)), tolerance_of(dtype)) << name;
    }
    EXPECT_EQ(error_of(k_cache.values(), k_after), 0);
    EXPECT_EQ(error_of(v_cache.values(), v_after), 0);
  });
}

}  // namespace attnkit::testing
