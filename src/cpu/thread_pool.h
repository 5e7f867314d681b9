// The threads that attnkit uses when its caller lends none.
#pragma once

#include "attnkit/context.h"

namespace attnkit::cpu {

/// Serves any number of callers at once, grows to the largest count it is asked to run, and starts
/// afresh in a forked child. Its size is `default_thread_count()`.
ThreadPool& own_thread_pool();

}  // namespace attnkit::cpu
