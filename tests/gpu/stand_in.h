// What the stand-in driver shares with the stand-ins for cuDNN and NCCL, and with the tests.
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum CudnnMode {
  // Like the driver's kernels, it computes nothing.
  IDLE,
  COMPUTES,
  // It works on the default stream, which is not ordered against any other.
  IGNORES_ITS_STREAM,
  HAS_NO_PLANS,
};

// `Field` in stand_in.rs and scripts/benchmark/stand_in.py list the same fields in the same order.
struct Control {
  _Atomic uint64_t capacity, neighbour;
  // Allocations numbered from `refuse_from` to just before `refuse_until` fail.
  _Atomic uint64_t refuse_from, refuse_until;
  _Atomic uint64_t poisoned;
  // What every launch answers, and whether the host has no memory to pin.
  _Atomic uint64_t launch_result, host_is_full;
  // A convolution in cuDNN counts as a launch too.
  _Atomic uint64_t used, peak, allocations, refused, launches, waits, modules, races;
  // The time that the stand-in spends on allocating and copying.
  _Atomic uint64_t own_nanoseconds;
  _Atomic uint64_t convolutions, cudnn_mode;
};

extern struct Control *card;
struct Stream;

// Adds work to a stream. It poisons the card unless that follows all earlier work.
int stand_in_enqueue(struct Stream *stream);
// Adds a collective to a stream, if that is not the compute stream and follows all of its work.
// Until the host has seen the collective finish, reading a result poisons the card.
int stand_in_communicate(struct Stream *stream);
// Whether these bytes lie in one live allocation.
int stand_in_holds(const char *start, size_t bytes);
// Notes that the allocation around this address no longer holds zeros.
void stand_in_writes(const char *start);
