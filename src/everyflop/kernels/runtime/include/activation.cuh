// The activation that the launcher's GATE names, as in core/gates.py.
#pragma once
#include "ptx.cuh"

// The constants are those of activation.py, times log2(e).
DEVICE float activated(float gate) {
  const float exponent = GATE == 2 ? 2.302208198f * gate * (1 + 0.044715f * gate * gate) : 1.442695041f * gate;
  return __fdividef(gate, 1 + fast_exp2(-exponent));
}
