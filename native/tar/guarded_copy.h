// Copying from a mapped file that may be cut short or unreadable, which would end the process with SIGBUS.
#pragma once

#include <cstddef>

namespace bl::tar {

// Call it before a run of copies: another library may have taken the signal since.
void catch_bus_errors();

// False if the system could not supply the bytes.
bool guarded_copy(char* into, const char* from, size_t count);

}  // namespace bl::tar
