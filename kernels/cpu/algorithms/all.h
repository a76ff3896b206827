// Every operation, written once over the primitives of the instruction set that includes this file.
//
// A token's result never depends on its neighbours in the step or on the threads: each sum has one order.
#pragma once
#include "attention.h"
#include "bandwidth.h"
#include "embed.h"
#include "experts.h"
#include "gptq.h"
#include "linear.h"
#include "recurrent.h"
#include "rowwise.h"

#define AS_TABLE_ENTRY(opcode, kernel, Record) [opcode] = kernel,
#define ALL_KERNELS {EACH_OPERATION(AS_TABLE_ENTRY)}
