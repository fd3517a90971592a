// Registers the ops with TensorFlow. Both functions need tf::Bind() to have succeeded.
#pragma once

#include "kernel/tf_api.h"

namespace graphedit {

void RegisterDefinitions(TF_Status* status);
void RegisterKernels(TF_Status* status);

}  // namespace graphedit
