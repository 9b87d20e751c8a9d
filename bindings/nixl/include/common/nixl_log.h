// Stands in for NIXL's header of this name, which needs a recent Abseil. The plugin logs by itself,
// and NIXL's back-end headers use only these two macros.

#ifndef CORELANE_NIXL_LOG_H
#define CORELANE_NIXL_LOG_H

#include <cassert>
#include <iostream>

#define NIXL_ERROR std::cerr
#define NIXL_ASSERT(condition) assert(condition)

#endif
