// Brings a block's operands through shared memory a chunk at a time, ahead of their products.
#pragma once

#include "cuda/portable/general/products.cuh"
#include "cuda/portable/general/workspace.cuh"

namespace attnkit::gpu::general {

/// A `Route` says which tiles pass by, and where the rows are that a lane looks after:
///   Step start(), Step after(Step)      a Step that does not `exist()` ends the route
///   Place kept_place(int product), Place passing_place(Step)
///   kConverts                           whether operands may be narrower than `Element`
///
/// At every step of the route, the whole block calls `add_product` for each product that has
/// columns, and then `accumulate`.
template <class Element, class Route>
class ChunkStream {
 public:
  /// Of the values, only the columns in `slab` are read.
  ATTNKIT_DEVICE ChunkStream(const Operands& operands, Route& route, Range slab)
      : operands_(operands), route_(route), slab_(slab), step_(route.start()) {
    __syncthreads();  // no warp is still using the workspace
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) load_next(stage);
  }

  /// scores += kept[product] · passing[product]ᵀ
  template <Terms kTerms = Terms::kUsual>
  ATTNKIT_DEVICE void add_product(Scores& scores, int product) {
    const int first = product == 0 ? 0 : chunks_of(0);
#pragma unroll 1
    for (int part = first; part < first + chunks_of(product); ++part) {
      const int stage = acquire();
      add_scores<kTerms>(scores, kept_chunk(part, stage), passing_chunk(stage));
    }
  }

  /// sums = sums * rescale + weights · values
  template <int kSlab>
  ATTNKIT_DEVICE void accumulate(Accumulator<kSlab>& sums, const Scores& weights,
                                 PerRow rescale = {1.0F, 1.0F}) {
    const Weights<Element> left(weights);
#pragma unroll 1
    for (int first = 0; first < slab_.size(); first += kColumns) {
      auto terms = left * passing_chunk(acquire());
      with_columns<kColumns>(sums, first, [&](Accumulator<kColumns>& part) {
        part.for_each([&](float& sum, int half, int column) {
          sum = fmaf(sum, rescale.of[half], terms.at(half, column));
        });
      });
    }
  }

 private:
  static constexpr int kColumns = Chunk<Element>::kColumns;

  ATTNKIT_DEVICE static int chunks_in(unsigned columns) { return ceil_div(columns, kColumns); }

  ATTNKIT_DEVICE int chunks_of(int product) const {
    return chunks_in(operands_.kept[product].columns);
  }

  /// A kept tile that is too wide to stay is loaded again at every step.
  ATTNKIT_DEVICE bool kept_stays() const { return chunks_of(0) + chunks_of(1) <= kKeptChunks; }

  ATTNKIT_DEVICE Chunk<Element>& passing_chunk(int stage) const {
    return Workspace<Element>::of_block().chunks.passing[stage];
  }

  ATTNKIT_DEVICE Chunk<Element>& kept_chunk(int part, int stage) const {
    return Workspace<Element>::of_block().chunks.kept[kept_stays() ? part : stage];
  }

  /// Waits for the next stage, and refills the previous one, which every warp has now left.
  ATTNKIT_DEVICE int acquire() {
    const unsigned stage = acquired_++ % kStages;
    cp_async_wait<kStages - 2>();
    __syncthreads();
    load_next((stage + kStages - 1) % kStages);
    return stage;
  }

  ATTNKIT_DEVICE void load_next(int stage) {
    if (step_.exists()) {
      if (part_ == 0) place_ = route_.passing_place(step_);
      const int second = chunks_of(0), values = second + chunks_of(1);
      const int operand = (part_ >= second) + (part_ >= values);
      const int column = part_ >= values ? slab_.begin + (part_ - values) * kColumns
                                         : (part_ - operand * second) * kColumns;
      load(passing_chunk(stage), operands_.passing[operand], place_, column);
      if (part_ < values && !kept_loaded_) {
        load(kept_chunk(part_, stage), operands_.kept[operand], route_.kept_place(operand), column);
      }
      if (++part_ == values + chunks_in(slab_.size())) {
        part_ = 0;
        step_ = route_.after(step_);
        kept_loaded_ = kept_stays();
      }
    }
    cp_async_commit();
  }

  ATTNKIT_DEVICE static void load(Chunk<Element>& chunk, const Matrix& matrix, Place place,
                                  int column) {
    chunk.template load<Route::kConverts>(matrix, matrix.row(place), column);
  }

  const Operands& operands_;
  Route& route_;
  Range slab_;
  unsigned acquired_ = 0;

  // Where the loads are, which is ahead of the products.
  typename Route::Step step_;
  int part_ = 0;  // counts the step's chunks over all its operands
  Place place_;
  bool kept_loaded_ = false;
};

}  // namespace attnkit::gpu::general
