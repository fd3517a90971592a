// Serves one request from a converted model through TensorFlow's C API, without Python.
//
//   host OP_LIBRARY MODEL_DIR INPUT_TENSOR OUTPUT_TENSOR ID...
//
// It feeds the ids as an int64 vector and prints the float32 output. Pass - as OP_LIBRARY where
// the op is preloaded or linked in. docs/serving.md shows how to build it.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

static void Check(const TF_Status* status, const char* action) {
  if (TF_GetCode(status) == TF_OK) return;
  fprintf(stderr, "cannot %s: %s\n", action, TF_Message(status));
  exit(1);
}

// `name` is "node:output", as a signature lists it.
static TF_Output FindTensor(TF_Graph* graph, char* name) {
  char* colon = strrchr(name, ':');
  if (colon) *colon = '\0';
  TF_Output tensor = {TF_GraphOperationByName(graph, name), colon ? atoi(colon + 1) : 0};
  if (tensor.oper) return tensor;
  fprintf(stderr, "the model has no node %s. saved_model_cli show lists its tensors\n", name);
  exit(1);
}

int main(int count, char** words) {
  if (count < 6) {
    fprintf(stderr, "usage: %s OP_LIBRARY MODEL_DIR INPUT_TENSOR OUTPUT_TENSOR ID...\n", words[0]);
    return 2;
  }
  TF_Status* status = TF_NewStatus();
  if (strcmp(words[1], "-") != 0) TF_LoadLibrary(words[1], status);
  Check(status, "load the op");

  const char* tag = "serve";
  TF_Graph* graph = TF_NewGraph();
  TF_Session* session = TF_LoadSessionFromSavedModel(TF_NewSessionOptions(), NULL, words[2], &tag,
                                                     1, graph, NULL, status);
  Check(status, "load the model");

  const int64_t length = count - 5;
  TF_Tensor *ids = TF_AllocateTensor(TF_INT64, &length, 1, length * sizeof(int64_t)), *result;
  for (int i = 0; i < length; ++i) ((int64_t*)TF_TensorData(ids))[i] = atoll(words[5 + i]);
  const TF_Output input = FindTensor(graph, words[3]), output = FindTensor(graph, words[4]);
  TF_SessionRun(session, NULL, &input, &ids, 1, &output, &result, 1, NULL, 0, NULL, status);
  Check(status, "run the model");
  if (TF_TensorType(result) != TF_FLOAT) {
    fprintf(stderr, "%s is not float32\n", words[4]);
    return 1;
  }
  for (int64_t i = 0; i < TF_TensorElementCount(result); ++i) {
    printf("%.9g\n", ((const float*)TF_TensorData(result))[i]);
  }
  TF_DeleteSession(session, status);
  Check(status, "unload the model");
  return 0;
}
