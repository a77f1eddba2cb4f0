// Which of the compiled kernels this processor can run.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kernels.h"

// Best first.
std::vector<std::pair<std::string, const Kernels*>> usable_kernels();

const Kernels& kernels_for(const std::string& instruction_set);
