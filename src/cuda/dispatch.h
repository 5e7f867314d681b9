// Picks a call's kernel from the table, and says why.
#pragma once

#include <cstdint>
#include <string>

#include "cuda/kernels.h"

namespace attnkit::gpu {

/// The kernels of one operation, as they suit one call on one GPU.
class Dispatch {
 public:
  template <class Launch>
  static Dispatch of(const Call& call, const DeviceInfo& device) {
    return {decltype(Kernel::launch)(Launch{}).index(), call, device};
  }

  /// The first that supports the call. Throws Unsupported if there is none.
  [[nodiscard]] const Kernel& best() const;

  /// The same, unless ATTNKIT_BACKEND forbids it.
  [[nodiscard]] const Kernel& choose() const;

  [[nodiscard]] const Kernel& named(std::string_view name) const;

  /// Starts with the kernel's name. An attention forward also tells of its backward.
  [[nodiscard]] std::string explain() const;

 private:
  /// In the order in which they are looked for, so a later one means a closer fit.
  enum class Obstacle : std::uint8_t {
    kForced,
    kGpu,
    kBuild,
    kDtype,
    kHeadDims,
    kOption,
    kRule,
    kNone
  };

  Dispatch(std::size_t operation, const Call& call, const DeviceInfo& device);

  [[nodiscard]] bool serves(const Kernel& kernel) const {
    return kernel.launch.index() == operation_;
  }
  [[nodiscard]] Obstacle obstacle_of(const Kernel& kernel) const;
  [[nodiscard]] std::string reason_against(std::string_view family, bool gathering) const;
  [[nodiscard]] std::string passed_over(const Kernel& chosen, std::string_view from) const;
  [[nodiscard]] std::string notes_on(const Kernel& kernel) const;

  std::size_t operation_;
  Call call_;
  DeviceInfo device_;
  std::string_view forced_;
  Options asked_ = 0;
};

}  // namespace attnkit::gpu
