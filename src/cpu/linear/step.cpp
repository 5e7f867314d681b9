// One token for each sequence. A task reads and writes one head's state once, where it lies.
#include "cpu/instruction_set.h"
#include "cpu/linear/decay.h"
#include "cpu/linear/range.h"
#include "cpu/linear/state.h"
#include "cpu/operations.h"
#include "cpu/workers.h"

namespace attnkit::cpu {
namespace linear {
namespace {

template <class T>
class Stepper {
 public:
  Stepper(const LinearStepProblem& problem, const TileKernels<T>& kernels)
      : problem_(problem),
        kernels_(kernels),
        down_(tiles_for(problem.attention.qk_dim())),
        across_(tiles_for(problem.attention.v_dim())),
        memory_(allocate<Tile<T>>(2 * (down_ + across_))) {}

  void run(int batch, int head, const TensorView& result) {
    const AttentionProblem& of = problem_.attention;
    const TensorView& slots = problem_.slots;
    const std::int64_t slot = read_index(slots.data, slots.dtype, offset_of(slots, {batch}));
    const Piece piece{{batch, 0, 1}, batch, head, {0, 1}};
    const Chunk token = Chunk::at(piece, 0, false);
    Tile<T>*q = memory_.get(), *k = q + down_, *v = k + down_, *out = v + across_;

    for (int part = 0; part < across_; ++part) std::ranges::fill(out[part].at[0], 0);
    const OptionalTensor state = slot < 0 ? std::nullopt : state_in(problem_.state, slot, head);
    if (state) {
      kernels_.load_rows(token.rows_in(of.q), static_cast<T>(of.scale), q);
      kernels_.load_rows(token.rows_in(of.k), 1, k);
      kernels_.load_rows(token.rows_in(of.v), 1, v);
      const Retention<T> kept = retention_of<T>(log_decay(problem_, piece, 0));
      for (int band = 0; band < down_; ++band) {
        kernels_.step_state(band_of(*state, band), q[band].at[0], k[band].at[0], v, kept, out);
      }
    }
    kernels_.store_rows(out, token.rows_in(result));
  }

 private:
  const LinearStepProblem& problem_;
  const TileKernels<T>& kernels_;
  int down_, across_;
  Buffer<Tile<T>> memory_;
};

}  // namespace
}  // namespace linear

template <class T>
void linear_step(const LinearStepProblem& problem, const TensorView& out, const Context& context) {
  const AttentionProblem& of = problem.attention;
  const int heads = of.heads();
  const std::int64_t tasks = std::int64_t{of.batch()} * heads;
  const Workers workers = Workers::for_elements(context, tasks * of.qk_dim() * of.v_dim());
  auto team = workers.make_team<linear::Stepper<T>>(tasks, problem, chosen_kernels<T>());
  const bool flushes = linear::may_flush<T>({&of.q, &of.k, &of.v});
  workers.for_each(tasks, [&](int worker, std::int64_t task) {
    const FlushSubnormals flush(flushes);
    team[worker].run(static_cast<int>(task / heads), static_cast<int>(task % heads), out);
  });
}

ATTNKIT_INSTANTIATE(linear_step)

}  // namespace attnkit::cpu
