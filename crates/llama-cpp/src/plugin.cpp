// The entry points, and the hooks through which ggml's CPU back end offers us every operation.
//
// The plug-in is an "extra buffer type" of that back end, as ggml's own repacking is, and not a back end
// itself. So the graph is never split, the threads are ggml's, and llama.cpp keeps flash attention on.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "operations.h"
#include "team.h"
#include "tensors.h"
#include "weights.h"

// ggml defines these too, but we link none of its libraries.
ggml::cpu::tensor_traits::~tensor_traits() = default;
ggml::cpu::extra_buffer_type::~extra_buffer_type() = default;

namespace tilewise {
namespace {

// How many operations of one kind we ran, and how many ggml did.
struct Tally {
    ggml_op op;
    const char* name;
    std::atomic<size_t> taken{0}, declined{0};
};
std::array<Tally, 6> tallies = {{{GGML_OP_MUL_MAT, "MUL_MAT"},
                                 {GGML_OP_MUL_MAT_ID, "MUL_MAT_ID"},
                                 {GGML_OP_FLASH_ATTN_EXT, "FLASH_ATTN_EXT"},
                                 {GGML_OP_GATED_DELTA_NET, "GATED_DELTA_NET"},
                                 {GGML_OP_SSM_SCAN, "SSM_SCAN"},
                                 {GGML_OP_SSM_CONV, "SSM_CONV"}}};

void print_tallies() {
    for (const Tally& tally : tallies) {
        std::fprintf(stderr, "tilewise: %s taken %zu, declined %zu\n", tally.name, tally.taken.load(),
                     tally.declined.load());
    }
}

// The layer for a product that we take, or null.
const tilewise_linear* layer_for(const ggml_tensor* op) {
    const Weight* weight = takes_product(op) ? weight_under(op->src[0]) : nullptr;
    return weight ? weight->layer() : nullptr;
}

// Lets ggml read the sources of an operation, from the `first` on.
void unpack_sources(const ggml_tensor* op, int first) {
    for (int index = first; index < GGML_MAX_SRC; index++) {
        if (Weight* weight = op->src[index] ? weight_under(op->src[index]) : nullptr) weight->unpack();
    }
}

bool only_renames_its_source(const ggml_tensor* op) {
    return op->op == GGML_OP_VIEW || op->op == GGML_OP_RESHAPE || op->op == GGML_OP_PERMUTE ||
           op->op == GGML_OP_TRANSPOSE;
}

class Extension final : public ggml::cpu::extra_buffer_type, public ggml::cpu::tensor_traits {
    // llama.cpp first asks this with a trial buffer, to choose where a weight goes. Once a weight is ours,
    // every operation on it must be supported, since no other back end can read it.
    bool supports_op(ggml_backend_dev_t, const ggml_tensor* op) override {
        const auto is_placed = [](const ggml_tensor* source) {
            return source && is_in_our_buffer(source) &&
                   (source->data || source->buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        };
        return takes_product(op) || std::any_of(std::begin(op->src), std::end(op->src), is_placed);
    }

    ggml::cpu::tensor_traits* get_tensor_traits(const ggml_tensor*) override { return this; }

    // ggml calls this for every operation before it runs a graph. For attention and the delta rule we leave
    // the size to ggml, so that it can take over after a failure. It needs more than our mailbox.
    bool work_size(int, const ggml_tensor* op, size_t& size) override {
        const bool is_our_product = layer_for(op) != nullptr;
        if (!only_renames_its_source(op)) unpack_sources(op, is_our_product ? 1 : 0);
        const bool needs_mailbox =
            is_our_product || (takes_recurrence(op) && op->op != GGML_OP_GATED_DELTA_NET);
        if (needs_mailbox) size = sizeof(Mailbox);
        return needs_mailbox;
    }

    bool compute_forward(ggml_compute_params* params, ggml_tensor* op) override {
        const auto is_its_tally = [&](const Tally& tally) { return tally.op == op->op; };
        const auto tally = std::find_if(tallies.begin(), tallies.end(), is_its_tally);
        if (tally == tallies.end()) return false;

        bool is_taken = false;
        if (const tilewise_linear* layer = layer_for(op)) {
            is_taken = true;
            on_ggml_threads(params, [&](const tilewise_threads* threads) {
                return or_abort(run_product(layer, op, threads), op);
            });
        } else if ((takes_attention(op) || takes_recurrence(op)) && !params->use_ref &&
                   params->wsize >= sizeof(Mailbox)) {
            const auto run = op->op == GGML_OP_FLASH_ATTN_EXT ? run_attention : run_recurrence;
            const auto call = [&](const tilewise_threads* threads) { return run(op, threads); };
            is_taken = on_ggml_threads(params, call) == TILEWISE_OK;
        }
        if (params->ith == 0)
            (is_taken ? tally->taken : tally->declined).fetch_add(1, std::memory_order_relaxed);
        return is_taken;
    }
};

bool start() {
    if (const std::string obstacle = find_host(); !obstacle.empty()) {
        std::fprintf(stderr, "tilewise: the plug-in does nothing, because %s\n", obstacle.c_str());
        return false;
    }
    // Never freed, since ggml may use it until the process ends.
    register_buffer_type(new Extension);
    if (secure_getenv("TILEWISE_GGML_STATS")) std::atexit(print_tallies);
    return true;
}

}  // namespace
}  // namespace tilewise

// For a program that loads ggml late, as Python does. Call it once ggml is loaded, and before the first model
// is. Returns 1 if the plug-in is active. Otherwise it prints the reason, and returns 0.
extern "C" int ggml_tilewise_init() {
    static const bool is_active = tilewise::start();
    return is_active ? 1 : 0;
}

// What ggml calls in the library that GGML_BACKEND_PATH names. It wants a back end, so it gets one with no
// devices.
extern "C" ggml_backend_reg_t ggml_backend_init() {
    static ggml_backend_reg registration = {};
    // An inactive plug-in passes for any version, or ggml would print a second error. Every version
    // begins this struct with the version, the name and the number of devices.
    ggml_tilewise_init();
    const auto cpu_registration = tilewise::host.cpu_registration;
    registration.api_version = cpu_registration ? cpu_registration()->api_version : GGML_BACKEND_API_VERSION;
    registration.iface.get_name = [](ggml_backend_reg_t) { return "Tilewise"; };
    registration.iface.get_device_count = [](ggml_backend_reg_t) { return size_t{0}; };
    return &registration;
}

// Starts the plug-in from LD_PRELOAD, since llama.cpp's programs read GGML_BACKEND_PATH only if they were
// built with GGML_BACKEND_DL. Such a build has not loaded its CPU back end yet, so there we set the variable.
__attribute__((constructor)) static void start_if_preloaded() {
    Dl_info own = {};
    const char* preloaded = secure_getenv("LD_PRELOAD");
    if (!preloaded || !dladdr(&tilewise::host, &own)) return;
    if (!std::strstr(preloaded, std::filesystem::path(own.dli_fname).filename().c_str())) return;
    if (tilewise::is_host_loaded()) {
        ggml_tilewise_init();
    } else {
        setenv("GGML_BACKEND_PATH", own.dli_fname, 0);  // NOLINT(concurrency-mt-unsafe): main has not begun.
    }
}
