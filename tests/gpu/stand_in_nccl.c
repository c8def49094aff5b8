// A stand-in for NCCL, which runs on the stand-in driver and moves no data.
//
// It refuses a call that is outside a group, on a buffer that is not allocated, or on a stream that
// is the compute stream or does not follow it. Each rank lists its calls in nccl-RANK.log, for a
// test to compare their order and sizes.
#include <stdio.h>
#include <string.h>

#include "stand_in.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 4, INVALID_USAGE = 5 };
enum { FLOAT = 7, SUM = 0 };

struct Id { char bytes[128]; };
static const struct Id the_id = {"the stand-in's id"};

static FILE *calls;
static int ranks, is_in_group;

const char *ncclGetErrorString(int status) { return status == INVALID_USAGE ? "invalid usage" : "invalid argument"; }
int ncclGetUniqueId(struct Id *id) { *id = the_id; return SUCCESS; }

int ncclCommInitRank(FILE **communicator, int count, struct Id id, int rank) {
  char name[32];
  snprintf(name, sizeof name, "nccl-%d.log", rank);
  if (memcmp(&id, &the_id, sizeof id) || rank < 0 || rank >= count) return INVALID_ARGUMENT;
  ranks = count;
  *communicator = calls = fopen(name, "w");
  return SUCCESS;
}

int ncclCommGetAsyncError(FILE *communicator, int *status) { return *status = communicator ? SUCCESS : INVALID_USAGE; }

int ncclGroupStart(void) { return is_in_group++ ? INVALID_USAGE : SUCCESS; }

int ncclGroupEnd(void) {
  fputs("end\n", calls);
  fflush(calls);
  return --is_in_group ? INVALID_USAGE : SUCCESS;
}

static int check(const char *from, const char *to, size_t count, int type, FILE *communicator, struct Stream *stream) {
  if (communicator != calls || type != FLOAT || !stand_in_holds(from, 4 * count) || !stand_in_holds(to, 4 * count))
    return INVALID_ARGUMENT;
  return is_in_group && stand_in_communicate(stream) ? SUCCESS : INVALID_USAGE;
}

int ncclAllReduce(const char *from, char *to, size_t count, int type, int op, FILE *communicator, struct Stream *stream) {
  fprintf(calls, "sum %zu\n", count);
  return op == SUM ? check(from, to, count, type, communicator, stream) : INVALID_ARGUMENT;
}

int ncclBroadcast(const char *from, char *to, size_t count, int type, int root, FILE *communicator, struct Stream *stream) {
  fprintf(calls, "broadcast %zu from %d\n", count, root);
  return root >= 0 && root < ranks ? check(from, to, count, type, communicator, stream) : INVALID_ARGUMENT;
}
