// Holds a matrix's memory, and fills it from a file's rows.
#pragma once

#include <nanobind/stl/shared_ptr.h>

#include "bindings/argument_checks.h"
#include "isa/dispatch.h"

// Returns how many bytes the matrix takes once it is repacked, on any instruction set.
inline size_t matrix_bytes(int type, size_t rows, size_t columns) {
  require(rows && columns && rows <= kMaxSide && columns <= kMaxSide, "a matrix's side is out of range");
  const Layout layout = portable::kKernels.layout(Type(type), int(columns));
  require(layout.file_row_bytes, "unknown tensor type, or rows that are not whole blocks");
  return (rows + kWidestPanel - 1) / kWidestPanel * kWidestPanel * layout.held_row_bytes;
}

// Python's `Matrix`: a matrix in one instruction set's layout, which keeps its memory alive.
class LoadedMatrix {
 public:
  LoadedMatrix(const std::string& instruction_set, int type, size_t rows, size_t columns,
               const Array<uint8_t, 1>& memory)
      : matrix{Type(type), int(rows), int(columns), memory.data()},
        kernels_(kernels_for(instruction_set)),
        memory_(memory) {
    require(memory.size() == matrix_bytes(type, rows, columns), "the memory has the wrong size");
    require_aligned(memory.data());
  }

  void fill(size_t first_row, const Array<const uint8_t, 2>& rows) {
    require(rows.shape(1) == kernels_.layout(matrix.type, matrix.columns).file_row_bytes,
            "the rows have the wrong number of bytes");
    require(first_row <= kMaxSide && first_row + rows.shape(0) <= size_t(matrix.rows), "too many rows");
    kernels_.repack(matrix, int(first_row), int(rows.shape(0)), rows.data());
  }

  const Matrix matrix;

 private:
  const Kernels& kernels_;
  Array<uint8_t, 1> memory_;
};
