#include "cpu/operations.h"
#include "cpu/workers.h"

namespace attnkit::cpu {

template <class T>
void rotary_step(const RotaryProblem& problem, const Context& context) {
  for (int sequence = 0; sequence < problem.batch; ++sequence) problem.check_length(sequence);
  for (const RotaryProblem::Part& part : problem.parts) {
    Workers::for_elements(context, problem.rows_of(part) * problem.dim)
        .for_each(std::int64_t{problem.batch} * part.tokens,
                  [&](int /*worker*/, std::int64_t task) {
                    const auto sequence = static_cast<int>(task / part.tokens);
                    const auto token = static_cast<int>(task % part.tokens);
                    for (int head = 0; head < part.heads; ++head) {
                      problem.turn<T>(part, sequence, token, head, 0, 1);
                    }
                  });
  }
}

ATTNKIT_INSTANTIATE(rotary_step)

}  // namespace attnkit::cpu
