// What the compiled function `sample` is told. runtime/device/orders.py has the layout, and Python fills it alike.

#pragma once

#include "errors.h"
#include "program.h"

enum { PC_NOT_FINITE = -1 };

typedef struct pc_sampler pc_sampler;

pc_sampler *pc_open_sampler(size_t capacity);
void pc_close_sampler(pc_sampler *sampler);

precast_status pc_check_sampling(const precast_sampling *sampling, precast_error *error);
// Returns the order to pick the token after `tokens`, of which the first `prompt` are not the answer's.
pc_tensor pc_write_order(pc_sampler *sampler, const precast_sampling *sampling, const int32_t *tokens, size_t length,
                         size_t prompt);
