// Everything attnkit offers to C++ callers.
#pragma once

#include "attnkit/attention.h"
#include "attnkit/cache.h"
#include "attnkit/context.h"
#include "attnkit/delta.h"
#include "attnkit/derivatives.h"
#include "attnkit/error.h"
#include "attnkit/linear.h"
#include "attnkit/mask.h"
#include "attnkit/merge.h"
#include "attnkit/mla.h"
#include "attnkit/tensor.h"
#include "attnkit/top_keys.h"
