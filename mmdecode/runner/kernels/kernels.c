/* The native CPU kernels. build.py compiles them for the local CPU, as one unit.
 *
 * Decoding on a CPU is bound by reading the weights, so they are kept narrow, and the next ones are fetched while the
 * current ones are multiplied. Every output is summed in the same order however many rows and threads share the call.
 */
#include "checksum.h"
#include "decoder.h"
#include "drafter.h"
#include "encoder.h"
#include "int8_attention.h"
