// Lending ggml's threads to Tilewise.
//
// ggml calls an operation on all its threads at once, whereas Tilewise is called on one, and hands out
// jobs from there. So thread 0 makes the call, and the others run its jobs until it has returned.
#pragma once

#include <cstddef>

#include "host.h"
#include "tilewise.h"

namespace tilewise {

// What thread 0 tells the others. It lies in the graph's work buffer, so two graphs can run at once.
struct Mailbox {
    // Null when the call has returned.
    tilewise_worker worker;
    void* job;
    size_t workers;
    tilewise_status status;
};

// Each job is between two of ggml's barriers, so the threads wait as the user has told ggml to.
inline void run_job(void* context, size_t workers, tilewise_worker worker, void* job) {
    const auto* params = static_cast<ggml_compute_params*>(context);
    *static_cast<Mailbox*>(params->wdata) = {worker, job, workers, TILEWISE_OK};
    host.barrier(params->threadpool);
    worker(job, 0);
    host.barrier(params->threadpool);
}

// All of ggml's threads call this, and all get the status that `call(threads)` returns on thread 0.
template <typename Call>
tilewise_status on_ggml_threads(ggml_compute_params* params, const Call& call) {
    auto& mailbox = *static_cast<Mailbox*>(params->wdata);
    if (params->ith == 0) {
        const tilewise_threads threads = {static_cast<size_t>(params->nth), run_job, params};
        const tilewise_status status = call(&threads);
        mailbox = {nullptr, nullptr, 0, status};
        host.barrier(params->threadpool);
    } else {
        const auto index = static_cast<size_t>(params->ith);
        for (host.barrier(params->threadpool); mailbox.worker; host.barrier(params->threadpool)) {
            if (index < mailbox.workers) mailbox.worker(mailbox.job, index);
            host.barrier(params->threadpool);
        }
    }
    const tilewise_status status = mailbox.status;
    // After a failure ggml takes over, and its threads write to the work buffer at once.
    if (status != TILEWISE_OK) host.barrier(params->threadpool);
    return status;
}

}  // namespace tilewise
