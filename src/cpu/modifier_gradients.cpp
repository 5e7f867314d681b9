#include "cpu/modifier_gradients.h"

#include <limits>
#include <vector>

#include "cpu/panel.h"

namespace attnkit::cpu {

void sum_sink_terms(const TensorView& terms, const TensorView& d_sinks) {
  std::vector<double> sums(d_sinks.shape[0]);
  for (std::int64_t row = 0; row < row_count(terms); ++row) {
    const Index index = row_index(terms, row);
    sums[sums.size() == 1 ? 0 : index[2]] += read_at<double>(terms, index);
  }
  for (std::int64_t head = 0; head < std::ssize(sums); ++head)
    write_at(d_sinks, {head}, sums[head]);
}

void sum_row_shifts(std::span<const Unit> units, const TensorView& lse, const OptionalTensor& d_lse,
                    const OptionalTensor& sink_terms, const TensorView& sums) {
  for (const Unit& unit : units) {
    for (std::int64_t at = 0; at < unit.panels(); ++at) {
      const Panel panel(unit, at);
      for (int row = 0; row < panel.rows; ++row) {
        const Index from = panel.index_of(row), to = panel.score_index_of(row, 0);
        if (read_at<double>(lse, from) == -std::numeric_limits<double>::infinity()) continue;
        const double d_row = d_lse ? read_at<double>(*d_lse, from) : 0;
        const double d_sink = sink_terms ? read_at<double>(*sink_terms, from) : 0;
        write_at(sums, to, read_at<double>(sums, to) + d_row - d_sink);
      }
    }
  }
}

}  // namespace attnkit::cpu
