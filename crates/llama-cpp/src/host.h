// The copy of ggml that the process has loaded.
//
// Its functions are looked up at run time. A build with GGML_BACKEND_DL, or Python's ctypes, opens ggml
// with RTLD_LOCAL, where the dynamic linker would not find them for us.
#pragma once

#include <string>

#include "ggml-cpu.h"
#include "traits.h"

namespace tilewise {

struct Host {
    decltype(&ggml_backend_cpu_get_extra_buffer_types) extra_buffer_types;
    decltype(&ggml_backend_cpu_reg) cpu_registration;
    decltype(&ggml_backend_reg_dev_get) device_of;
    decltype(&ggml_backend_buffer_init) new_buffer;
    decltype(&ggml_barrier) barrier;
    decltype(&ggml_nbytes) size_of;
    decltype(&ggml_type_size) type_size;
};

// Valid once `find_host` has succeeded.
extern Host host;

// Whether the process has ggml's CPU back end yet.
bool is_host_loaded();

// Fills in `host`. Returns why that ggml cannot be used, or nothing if it can.
std::string find_host();

}  // namespace tilewise
