// The table of kernels for the instruction set being compiled.
#include "isa/isa.h"

namespace ISA {

const Kernels kKernels = {layout,
                          repack,
                          read_row,
                          project,
                          project_heads,
                          gate,
                          add_experts,
                          add_normalised,
                          soft_cap,
                          copy,
                          normalize,
                          multiply,
                          add,
                          mixing_weights,
                          score_streams,
                          gate_streams,
                          sum_streams,
                          update_streams,
                          rotate_and_store,
                          attend,
                          rotate,
                          layer_norm,
                          store_rows,
                          pool,
                          add_convolution,
                          select,
                          attend_sparse,
                          recur,
                          read_memory,
                          multiply_in_registers};

}  // namespace ISA
