// In dependency order. Included inside an unnamed namespace, after an instruction set's primitives.
#include "math.inl"
#include "activations.inl"
#include "codes.inl"
#include "formats.inl"
#include "matmul.inl"
#include "attention.inl"
