// Finds which of the compiled instruction sets this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

// Returns their names and kernels, best first.
std::vector<std::pair<std::string, const Kernels*>> usable_kernels();

// Throws std::invalid_argument if this processor cannot run that instruction set.
const Kernels& kernels_for(const std::string& instruction_set);
