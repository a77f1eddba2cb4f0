#pragma once

#include <nanobind/nanobind.h>

// Defines the class `Ops`, whose methods check their arguments and return an `Op`.
void bind_ops(nanobind::module_&);
