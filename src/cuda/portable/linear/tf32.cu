#include "cuda/portable/linear/launch.cuh"

namespace attnkit::gpu::portable {

template void scan_in_chunks<Precision::kTf32>(const linear::Scan&, const linear::ScanPlan&,
                                               Queue&);
template void gradients_in_chunks<Precision::kTf32>(const linear::GradientArrays&,
                                                    const linear::GradientPlan&, Queue&);

}  // namespace attnkit::gpu::portable
