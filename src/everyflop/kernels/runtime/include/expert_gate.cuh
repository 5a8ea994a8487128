// An expert's activation, as in moe/gating.py.
#pragma once
#include "activation.cuh"

// The comparisons leave a NaN as it is.
DEVICE float gated(float gate, float up, float limit, float steepness) {
  if (!CLAMPED) return activated(gate) * up;
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return __fdividef(gate * (up + 1), 1 + fast_exp2(gate * (-1.442695041f * steepness)));
}
