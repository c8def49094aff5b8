// A stand-in for cuDNN 9's backend API, which runs on the stand-in driver.
//
// It checks each convolution's buffers, workspace and order. Its best engine is not
// deterministic and its second asks for too much workspace, so executing either is an error. The
// third takes what real plans for NCHW take at most: a copy of the operands and the result.
#include <stdlib.h>
#include <string.h>

#include "stand_in.h"

enum { SUCCESS = 0, BAD_PARAM = 2000, NOT_SUPPORTED = 3000, EXECUTION_FAILED = 5000 };
enum { INPUT_GRADIENT = 12, WEIGHT_GRADIENT = 11, FORWARD = 10, HEURISTIC = 4 };
enum { ENGINES = 3, NONDETERMINISTIC = 4, HALF = 2 };

// Every attribute holds up to four numbers or pointers.
struct Descriptor {
  int kind, count, engine;
  struct Descriptor *graph;
  struct { int name; int64_t values[4]; } attributes[8];
};

struct Handle { struct Stream *stream; };

static const int64_t *values(const struct Descriptor *descriptor, int name) {
  for (int i = 0; i < descriptor->count; i++)
    if (descriptor->attributes[i].name == name) return descriptor->attributes[i].values;
  abort();
}

static struct Descriptor *child(const struct Descriptor *descriptor, int name) {
  return (struct Descriptor *)values(descriptor, name)[0];
}

// The input, the weight and the output, whichever of them is computed.
struct Convolution { int kind; struct Descriptor *settings, *tensors[3]; };

static struct Convolution convolution_of(const struct Descriptor *plan) {
  struct Descriptor *operation = child(child(plan, 401)->graph, 801);
  int first = operation->kind == FORWARD ? 702 : operation->kind == INPUT_GRADIENT ? 708 : 714;
  return (struct Convolution){
      operation->kind, child(operation, first),
      {child(operation, first + 2), child(operation, first + 1), child(operation, first + 3)}};
}

static int64_t bytes_of(const struct Descriptor *tensor) {
  return values(tensor, 902)[0] * values(tensor, 903)[0] * (values(tensor, 901)[0] == HALF ? 2 : 4);
}

static int64_t workspace_of(const struct Descriptor *plan) {
  struct Convolution own = convolution_of(plan);
  int64_t copies = bytes_of(own.tensors[0]) + bytes_of(own.tensors[1]) + bytes_of(own.tensors[2]);
  return copies + (child(plan, 401)->engine == 1 ? 64 << 20 : 0);
}

size_t cudnnGetVersion(void) { return 91900; }
size_t cudnnGetCudartVersion(void) { return 12080; }
const char *cudnnGetErrorString(int status) { return status == EXECUTION_FAILED ? "CUDNN_STATUS_EXECUTION_FAILED" : "CUDNN_STATUS_BAD_PARAM"; }
int cudnnCreate(struct Handle **handle) { *handle = calloc(1, sizeof **handle); return SUCCESS; }
int cudnnSetStream(struct Handle *handle, struct Stream *stream) { handle->stream = stream; return SUCCESS; }
int cudnnBackendDestroyDescriptor(struct Descriptor *descriptor) { free(descriptor); return SUCCESS; }

int cudnnBackendCreateDescriptor(int kind, struct Descriptor **descriptor) {
  *descriptor = calloc(1, sizeof **descriptor);
  (*descriptor)->kind = kind;
  return SUCCESS;
}

int cudnnBackendSetAttribute(struct Descriptor *descriptor, int name, int type, int64_t count, const void *from) {
  int is_wide = type == 0 || type == 3 || type == 6 || type == 15;
  if (count > 4 || descriptor->count == 8) return BAD_PARAM;
  descriptor->attributes[descriptor->count].name = name;
  memcpy(descriptor->attributes[descriptor->count++].values, from, is_wide ? 8 * count : 4);
  return SUCCESS;
}

int cudnnBackendFinalize(struct Descriptor *descriptor) {
  return descriptor->kind == HEURISTIC && card->cudnn_mode == HAS_NO_PLANS ? NOT_SUPPORTED : SUCCESS;
}

int cudnnBackendGetAttribute(struct Descriptor *descriptor, int name, int type, int64_t room, int64_t *count, void *to) {
  struct Descriptor **children = to;
  *count = 1;
  switch (name) {
  case 202:  // a heuristic's engine configs
    for (*count = 0; *count < ENGINES && *count < room; ++*count)
      children[*count]->engine = *count, children[*count]->graph = child(descriptor, 201);
    return SUCCESS;
  case 300:  // a config's engine
    children[0]->engine = descriptor->engine;
    return SUCCESS;
  case 1303:  // an engine's numerical notes
    *count = descriptor->engine == 0, *(int *)to = NONDETERMINISTIC;
    return SUCCESS;
  case 402:
    *(int64_t *)to = workspace_of(descriptor);
    return SUCCESS;
  default:
    return NOT_SUPPORTED;
  }
}

static int64_t place(const struct Descriptor *tensor, int64_t n, int64_t c, int64_t y, int64_t x) {
  const int64_t *strides = values(tensor, 903);
  return n * strides[0] + c * strides[1] + y * strides[2] + x * strides[3];
}

static void compute(struct Convolution own, float *data[3]) {
  const int64_t *in = values(own.tensors[0], 902), *kernel = values(own.tensors[1], 902), *out = values(own.tensors[2], 902);
  int64_t stride = values(own.settings, 103)[0], padding = values(own.settings, 104)[0];
  int result = own.kind == FORWARD ? 2 : own.kind == WEIGHT_GRADIENT;
  stand_in_writes((char *)data[result]);
  memset(data[result], 0, bytes_of(own.tensors[result]));
  for (int64_t o = 0; o < out[0] * out[1] * out[2] * out[3]; o++)
    for (int64_t k = 0; k < kernel[1] * kernel[2] * kernel[3]; k++) {
      int64_t n = o / (out[1] * out[2] * out[3]), to = o / (out[2] * out[3]) % out[1], row = o / out[3] % out[2], column = o % out[3];
      int64_t from = k / (kernel[2] * kernel[3]), down = k / kernel[3] % kernel[2], across = k % kernel[3];
      int64_t y = row * stride + down - padding, x = column * stride + across - padding;
      if (y < 0 || x < 0 || y >= in[2] || x >= in[3]) continue;
      float *at[3] = {data[0] + place(own.tensors[0], n, from, y, x), data[1] + place(own.tensors[1], to, from, down, across),
                      data[2] + place(own.tensors[2], n, to, row, column)};
      *at[result] += *at[(result + 1) % 3] * *at[(result + 2) % 3];
    }
}

int cudnnBackendExecute(struct Handle *handle, struct Descriptor *plan, struct Descriptor *pack) {
  struct Convolution own = convolution_of(plan);
  float *data[3] = {0};
  card->launches++;
  card->convolutions++;
  for (int tensor = 0; tensor < 3; tensor++) {
    for (int i = 0; i < 3; i++)
      if (values(pack, 1000)[i] == values(own.tensors[tensor], 906)[0]) data[tensor] = (float *)values(pack, 1001)[i];
    if (!stand_in_holds((char *)data[tensor], bytes_of(own.tensors[tensor]))) return BAD_PARAM;
  }
  if (child(plan, 401)->engine != 2 || !stand_in_holds((char *)values(pack, 1003)[0], workspace_of(plan))) return BAD_PARAM;
  if (stand_in_enqueue(card->cudnn_mode == IGNORES_ITS_STREAM ? NULL : handle->stream)) return EXECUTION_FAILED;
  if (card->cudnn_mode == COMPUTES) compute(own, data);
  return SUCCESS;
}
