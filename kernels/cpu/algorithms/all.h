// Every operation, written once over the primitives of the instruction set that includes this file.
//
// A token's result never depends on its neighbours in the step or on the threads: each sum has one order.
#pragma once
#include "attention.h"
#include "bandwidth.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "recurrent.h"
#include "rowwise.h"

#define ALL_KERNELS \
  { \
    [EMBED] = embed, [NORM] = norm, [LINEAR] = linear, [ROTATE] = rotate, [STORE] = store, [ATTEND] = attend, \
    [GATE] = gate, [ADD] = add, [SCALE] = scale, [SOFTCAP] = softcap, [TAKE_LAST] = take_last, [ROUTE] = route, \
    [EXPERT_LINEAR] = expert_linear, [COMBINE] = combine, [CONVOLVE] = convolve, [DELTA_RULE] = delta_rule, \
    [READ_THROUGH] = read_through, \
  }
