#include "attnkit/merge.h"

#include "core/dispatch.h"
#include "core/row_arrays.h"

namespace attnkit {
namespace {

const TensorView& first_out(std::span<const Partial> parts) {
  if (parts.empty()) refuse("outs", "at least one partial result", "none");
  return parts.front().out;
}

/// Checks partial results against the first of a merge.
class PartialChecks {
 public:
  explicit PartialChecks(std::span<const Partial> parts) : first_("outs[0]", first_out(parts)) {
    first_.expect_floats();
    if (const Extents shape = shape_of(first_.view()); shape.empty() || shape.back() == 0) {
      first_.refuse_shape("shape [..., dim] with a dim of at least 1");
    }
  }

  [[nodiscard]] Partial one(const Argument& out, const Argument& lse, Access access) const {
    if (access == Access::kWrite) out.expect_writable(), lse.expect_writable();
    out.expect_like(first_);
    lse.expect_device_of(first_);
    lse.expect_dtype(is_fp64() ? DType::kFloat64 : DType::kFloat32);
    lse.expect_shape(shape_of(first_.view()).first(first_.view().rank - 1));
    return {with_rank(out.view(), 4), with_rank(lse.view(), 3)};
  }

  [[nodiscard]] std::vector<Partial> each(const std::string& prefix, std::span<const Partial> parts,
                                          Access access) const {
    std::vector<Partial> checked(parts.size());
    for (std::size_t at = 0; at < parts.size(); ++at) {
      const auto name = [&](const char* list) { return prefix + list + std::to_string(at) + "]"; };
      checked[at] = one({name("outs["), parts[at].out}, {name("lses["), parts[at].lse}, access);
    }
    return checked;
  }

  [[nodiscard]] std::unique_ptr<Backend> backend(const Context& context) const {
    return backend_for(first_.view().device, context, is_fp64());
  }

 private:
  [[nodiscard]] bool is_fp64() const { return first_.view().dtype == DType::kFloat64; }

  Argument first_;
};

}  // namespace

void merge(std::span<const Partial> parts, const Partial& merged, const Context& context) {
  const PartialChecks checks(parts);
  const std::vector<Partial> inputs = checks.each("", parts, Access::kRead);
  const Partial result = checks.one({"out", merged.out}, {"lse", merged.lse}, Access::kWrite);
  checks.backend(context)->merge(inputs, result);
}

void merge_backward(std::span<const Partial> parts, const Partial& d_merged,
                    std::span<const Partial> d_parts, const Context& context) {
  const PartialChecks checks(parts);
  const std::vector<Partial> inputs = checks.each("", parts, Access::kRead);
  if (d_parts.size() != parts.size()) {
    refuse("d_parts", text(parts.size(), " gradients, one for each part"), text(d_parts.size()));
  }
  const Partial upstream =
      checks.one({"d_out", d_merged.out}, {"d_lse", d_merged.lse}, Access::kRead);
  const std::vector<Partial> gradients = checks.each("d_", d_parts, Access::kWrite);
  checks.backend(context)->merge_backward(inputs, upstream, gradients);
}

}  // namespace attnkit
