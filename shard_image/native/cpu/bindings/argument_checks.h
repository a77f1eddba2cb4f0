// Converts Python's arguments to the kernels' structs. Every size and index is checked here, in
// batch_checks.h or where an op is made, so that the kernels need no checks.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "kernels.h"

namespace nb = nanobind;

template <class Value, int Dimensions>
using Array = nb::ndarray<Value, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Rows = Array<float, 2>;
using StridedRows = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using OptionalVector = std::optional<Array<const float, 1>>;

constexpr size_t kMaxSide = size_t(1) << 24;
constexpr int kMaxHeadSize = 1 << 14;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Value>
void require_shape(const Array<Value, 2>& array, size_t rows, size_t columns,
                   const char* message = "the output has the wrong shape") {
  require(array.shape(0) == rows && array.shape(1) == columns, message);
}

inline void require_aligned(const void* memory) {
  require(uintptr_t(memory) % 4 == 0, "the memory is not aligned");
}

inline const float* vector_of(const OptionalVector& vector, size_t size, const char* message) {
  require(!vector || vector->size() == size, message);
  return vector ? vector->data() : nullptr;
}

// A norm comes as its weights and its epsilon.
using NormArgument = std::optional<std::pair<Array<const float, 1>, float>>;

inline Norm norm_of(const NormArgument& norm, size_t least, size_t most) {
  if (!norm) return {};
  require(norm->first.size() >= least && norm->first.size() <= most, "the norm does not match the input");
  return {norm->first.data(), int(norm->first.size()), norm->second};
}

inline size_t side_of(size_t size) {
  require(size && size <= kMaxSide, "the input's size is out of range");
  return size;
}

// The rows may be some of wider rows' columns.
template <class TwoDimensions>
Input input_of(const TwoDimensions& x, const NormArgument& norm) {
  const size_t tokens = side_of(x.shape(0)), columns = side_of(x.shape(1));
  require(columns == 1 || x.stride(1) == 1, "a row's values must be neighbours");
  return {x.data(), int(tokens), int(columns), x.stride(0), norm_of(norm, columns, columns)};
}

using ViewArgument = nb::ndarray<float, nb::ndim<3>, nb::device::cpu>;

// Returns `x` as a view in the shape of `like`. With `broadcast`, an axis may instead have a single value.
inline View view_of(const ViewArgument& x, const ViewArgument& like, bool broadcast = false) {
  ptrdiff_t strides[3];
  for (int axis = 0; axis < 3; ++axis) {
    require(x.shape(axis) == side_of(like.shape(axis)) || (broadcast && x.shape(axis) == 1),
            "the views have different shapes");
    strides[axis] = x.shape(axis) == 1 ? 0 : x.stride(axis);
  }
  side_of(like.shape(1) * like.shape(2));
  require(strides[2] == 1 || x.shape(2) == 1 || (broadcast && !strides[2]),
          "a head's values must be neighbours");
  return {x.data(),   int(like.shape(0)), int(like.shape(1)), int(like.shape(2)),
          strides[0], strides[1],         strides[2]};
}
