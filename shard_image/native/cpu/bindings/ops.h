// The class `Ops`. Each of its methods checks its arguments once, and returns an `Op` to run later.
#pragma once

#include "bindings/loaded_matrix.h"
#include "bindings/program.h"

struct Ops {
  explicit Ops(const std::string& instruction_set) : kernels(&kernels_for(instruction_set)) {}
  const Kernels* kernels;
};

// Wraps `make` as a method of `Ops`. The op that it returns keeps its arguments alive.
template <class... Arguments>
auto method(Op (*make)(const Kernels*, Arguments...)) {
  return [make](const Ops& self, Arguments... arguments) {
    Op op = make(self.kernels, arguments...);
    op.arguments = std::make_shared<std::tuple<Arguments...>>(std::move(arguments)...);
    return op;
  };
}

// An op keeps pointers into such an argument, so it must not be converted to a temporary copy.
inline auto shared(const char* name) { return nb::arg(name).noconvert(); }

// Returns the same rows, limited to the first `tokens`.
template <class WithTokens>
WithTokens leading(WithTokens rows, int tokens) {
  rows.tokens = tokens;
  return rows;
}

void bind_product_ops(nb::class_<Ops>&);
void bind_batch_ops(nb::class_<Ops>&);
void bind_sparse_ops(nb::class_<Ops>&);
void bind_stream_ops(nb::class_<Ops>&);
void bind_row_ops(nb::module_&, nb::class_<Ops>&);
