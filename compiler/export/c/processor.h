#pragma once

#include "errors.h"
#include "program.h"

// Finds the fastest variant that this processor can run, or the one that PRECAST_VARIANT names.
precast_status pc_choose_variant(const pc_variant **variant, precast_error *error);
