// Spares a call the page faults of results that were just allocated.
#pragma once

#include <initializer_list>

#include "attnkit/context.h"
#include "attnkit/tensor.h"

namespace attnkit::cpu {

/// Has the system back the arrays with memory in bulk, at half the cost of a fault for each page.
/// It changes no value. It passes over arrays that are small, have gaps or are backed already.
void map_pages(std::initializer_list<TensorView> results, const Context& context);

}  // namespace attnkit::cpu
