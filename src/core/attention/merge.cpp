#include "attnkit/merge.h"

#include "core/checks.h"
#include "core/dispatch.h"

namespace attnkit {
namespace {

/// Checks partial results against the first of a merge.
class PartialChecks {
 public:
  explicit PartialChecks(const Partial& first) : first_("outs[0]", first.out) {
    first_.expect_floats();
    if (first.out.rank == 0 || first.out.shape[first.out.rank - 1] == 0) {
      first_.refuse_shape("shape [..., dim] with a dim of at least 1");
    }
  }

  [[nodiscard]] Partial input(const Argument& out, const Argument& lse) const {
    const TensorView& first = first_.view();
    out.expect_like(first_);
    lse.expect_device_of(first_);
    lse.expect_dtype(first.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32);
    lse.expect_shape(shape_of(first).first(first.rank - 1));
    return {with_rank(out.view(), 4), with_rank(lse.view(), 3)};
  }

  [[nodiscard]] Partial output(const Argument& out, const Argument& lse) const {
    out.expect_writable();
    lse.expect_writable();
    return input(out, lse);
  }

 private:
  Argument first_;
};

std::string indexed(std::string name, std::size_t index) {
  return name.append("[").append(std::to_string(index)).append("]");
}

MergeProblem describe(std::span<const Partial> parts) {
  if (parts.empty()) refuse("outs", "at least one partial result", "none");
  const PartialChecks checks(parts.front());
  MergeProblem problem;
  problem.parts.reserve(parts.size());
  for (std::size_t at = 0; at < parts.size(); ++at) {
    problem.parts.push_back(
        checks.input({indexed("outs", at), parts[at].out}, {indexed("lses", at), parts[at].lse}));
  }
  return problem;
}

}  // namespace

void merge(std::span<const Partial> parts, const Partial& merged, const Context& context) {
  const MergeProblem problem = describe(parts);
  const Partial result =
      PartialChecks(parts.front()).output({"out", merged.out}, {"lse", merged.lse});
  backend_for(result.out.device).merge(problem, result, context);
}

void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                    std::span<const Partial> d_parts, const Context& context) {
  const MergeProblem problem = describe(parts);
  if (d_parts.size() != parts.size()) {
    refuse("d_parts", text(parts.size(), " gradients, one for each part"), text(d_parts.size()));
  }
  const PartialChecks checks(parts.front());
  const Partial upstream = checks.input({"d_out", d_merged.out}, {"d_lse", d_merged.lse});
  std::vector<Partial> gradients;
  gradients.reserve(d_parts.size());
  for (std::size_t at = 0; at < d_parts.size(); ++at) {
    gradients.push_back(checks.output({indexed("d_outs", at), d_parts[at].out},
                                      {indexed("d_lses", at), d_parts[at].lse}));
  }
  backend_for(upstream.out.device).merge_backward(problem, upstream, gradients, context);
}

}  // namespace attnkit
