// Runs attention and its backward on random arrays, beside a plain fp64 version of the definition.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "attnkit/attnkit.h"
#include "cpu_arrays.h"

namespace attnkit::testing {

struct Sizes {
  int batch = 1, q_len = 70, k_len = 150, heads = 2, kv_heads = 2, dim = 24, v_dim = 24;
  DType dtype = DType::kFloat32;
  Layout layout = Layout::kRowMajor;
  bool packed = false;  ///< the arrays have no batch axis
};

/// Where a score is. Rows and keys count from the start of their sequence.
struct Place {
  int sequence, head, row, key;
  int position;  ///< of the row
};

/// Results and gradients by name, in row-major order.
using Outcome = std::map<std::string, std::vector<double>>;

struct Trial {
  explicit Trial(const Sizes& wanted);

  void pack(const std::vector<int>& q_starts, const std::vector<int>& k_starts);
  /// `shape` has four axes.
  void add_bias(const Shape& shape);
  void add_alibi();
  void add_sinks();

  [[nodiscard]] Outcome run(const Context& context = {}) const;
  [[nodiscard]] Outcome reference() const;
  /// Compares the two on every instruction set that this processor has.
  void check() const;

  Sizes sizes;
  std::mt19937 random{1};
  Array q, k, v, d_out, d_lse;
  std::optional<Array> bias, slopes, sinks, cu_seqlens_q, cu_seqlens_k;
  std::vector<int> q_offsets, k_offsets;
  AttentionOptions options;
  /// The reference's account of `options.mask`.
  std::function<bool(const Place&)> sees = [](const Place&) { return true; };
};

/// Calls `test` with ATTNKIT_CPU_ISA set to each instruction set that this processor has.
void on_each_instruction_set(const std::function<void()>& test);

/// Sets the number of threads while it lives.
class ThreadCount {
 public:
  explicit ThreadCount(int count) { set_num_threads(count); }
  ~ThreadCount() { set_num_threads(0); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
};

}  // namespace attnkit::testing
