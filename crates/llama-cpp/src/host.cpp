#include "host.h"

#include <dlfcn.h>
#include <link.h>

#include <string_view>
#include <vector>

namespace tilewise {

Host host;

namespace {

// The linker's name for ggml_backend_cpu_get_extra_buffer_types(), which is a C++ function.
constexpr const char* EXTRA_BUFFER_TYPES = "_Z39ggml_backend_cpu_get_extra_buffer_typesv";

template <typename Function>
bool look_up(void* library, const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
}

// A loaded library through which ggml's CPU back end can be reached, or null.
void* find_cpu_library() {
    std::vector<std::string> paths;
    const auto collect = [](dl_phdr_info* library, size_t, void* paths) {
        static_cast<std::vector<std::string>*>(paths)->emplace_back(library->dlpi_name);
        return 0;
    };
    dl_iterate_phdr(collect, &paths);
    for (const std::string& path : paths) {
        void* library = dlopen(path.empty() ? nullptr : path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
        if (library && dlsym(library, EXTRA_BUFFER_TYPES)) return library;
        if (library) dlclose(library);
    }
    return nullptr;
}

// ggml reports a short hash, perhaps followed by "-dirty". Without a hash on both sides, nothing is known.
bool is_another_commit(std::string_view running) {
    const std::string_view ours = BUILT_FOR_COMMIT, hash = running.substr(0, running.find('-'));
    return !ours.empty() && hash != "unknown" && ours.substr(0, hash.size()) != hash;
}

// GGML_BACKEND_API_VERSION has stayed the same while operations were renumbered, so they are checked too.
bool has_our_layouts(void* library) {
    decltype(&ggml_op_name) name_of = nullptr;
    decltype(&ggml_tensor_overhead) overhead = nullptr;
    constexpr size_t object_header = 32;
    const auto is_named = [&](ggml_op op, std::string_view name) { return name_of(op) == name; };
    return look_up(library, "ggml_op_name", name_of) && look_up(library, "ggml_tensor_overhead", overhead) &&
           host.cpu_registration()->api_version == GGML_BACKEND_API_VERSION &&
           overhead() == object_header + sizeof(ggml_tensor) && is_named(GGML_OP_MUL_MAT, "MUL_MAT") &&
           is_named(GGML_OP_MUL_MAT_ID, "MUL_MAT_ID") && is_named(GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT");
}

}  // namespace

bool is_host_loaded() { return find_cpu_library() != nullptr; }

std::string find_host() {
    void* library = find_cpu_library();
    if (!library) return "no shared library of ggml's CPU back end is loaded";

    decltype(&ggml_version) version = nullptr;
    decltype(&ggml_commit) commit = nullptr;
    const bool is_named =
        look_up(library, "ggml_version", version) && look_up(library, "ggml_commit", commit);
    const bool is_complete = look_up(library, EXTRA_BUFFER_TYPES, host.extra_buffer_types) &&
                             look_up(library, "ggml_backend_cpu_reg", host.cpu_registration) &&
                             look_up(library, "ggml_backend_reg_dev_get", host.device_of) &&
                             look_up(library, "ggml_backend_buffer_init", host.new_buffer) &&
                             look_up(library, "ggml_barrier", host.barrier) &&
                             look_up(library, "ggml_nbytes", host.size_of) &&
                             look_up(library, "ggml_type_size", host.type_size);
    if (is_named && is_complete && version() == std::string_view(BUILT_FOR_VERSION) &&
        !is_another_commit(commit()) && has_our_layouts(library)) {
        return "";
    }
    const std::string running = is_named ? std::string(version()) + " " + commit() : "of an older version";
    const std::string ours = BUILT_FOR_VERSION " " + std::string(BUILT_FOR_COMMIT).substr(0, 7);
    return "it was built for ggml " + ours + ", but this is ggml " + running + ": build it again";
}

}  // namespace tilewise
