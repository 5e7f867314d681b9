// What attnkit throws. A call refused with one of these has written nothing.
#pragma once

#include <stdexcept>

namespace attnkit {

/// An argument has a wrong shape, value or device.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// An argument has a wrong dtype.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The call is valid, but this build has no kernel for it on that device.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace attnkit
