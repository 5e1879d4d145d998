// Opening and closing the weights.

#include "model.h"

#include <stdlib.h>
#include <string.h>

#include "processor.h"
#include "system.h"
#include "weights.h"

static precast_status prepare(precast_model *model, bool pinned, precast_error *error) {
  model->tables = pc_export.tables_start < pc_export.tensors_start ? model->file + pc_export.tables_start : NULL;
  model->tensors = model->file + pc_export.tensors_start;
  for (const pc_extent *extent = pc_export.extents; extent < pc_export.extents + pc_export.extent_count; extent++) {
    pc_advise(model->tensors + extent->start, extent->size, extent->on_disk);
    if (extent->on_disk) continue;
    model->resident_bytes += extent->size;
    int cause = pinned ? pc_pin(model->tensors + extent->start, extent->size) : 0;
    if (cause) {
      return pc_fail(error, PRECAST_NO_MEMORY,
                     "Cannot lock %zu bytes of weights in memory: %s. Raise `ulimit -l`, "
                     "or leave them unlocked.",
                     extent->size, strerror(cause));
    }
  }
  return PRECAST_OK;
}

precast_status precast_open_model(int version, const char *path, unsigned flags, precast_model **model,
                                  precast_error *error) {
  if (version != PRECAST_VERSION) {
    return pc_fail(error, PRECAST_WRONG_VERSION,
                   "This program was compiled with version %d of precast.h, and the "
                   "library has version %d. Compile it with the library's own header.",
                   version, PRECAST_VERSION);
  }
  REQUIRE(model);
  *model = NULL;
  REQUIRE(path);
  if (flags & ~(unsigned)PRECAST_LOCK_WEIGHTS) return pc_fail(error, PRECAST_INVALID, "Unknown flags %#x.", flags);
  precast_model opened = {.holders = 1};
  TRY(pc_choose_variant(&opened.variant, error));
  size_t size;
  int cause = pc_map_file(path, &opened.file, &size);
  if (cause) return pc_fail(error, PRECAST_UNREADABLE, "Cannot read the weights %s: %s.", path, strerror(cause));

  precast_status status = pc_check_weights(opened.file, size, path, error);
  if (!status) status = prepare(&opened, flags & PRECAST_LOCK_WEIGHTS, error);
  if (!status && !(*model = malloc(sizeof opened))) status = pc_fail(error, PRECAST_NO_MEMORY, "Out of memory.");
  if (status)
    pc_unmap_file(opened.file, size);
  else
    **model = opened;
  return status;
}

void precast_close_model(precast_model *model) {
  if (!model || atomic_fetch_sub(&model->holders, 1) > 1) return;
  pc_unmap_file(model->file, pc_export.file_bytes);
  free(model);
}
