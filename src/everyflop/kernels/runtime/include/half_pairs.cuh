// Arithmetic on two 16-bit floats in a register, which is how weights become tensor-core operands.
#pragma once
#include "ptx.cuh"

#ifdef FLOAT16
constexpr int MANTISSA_BITS = 10, EXPONENT_BIAS = 15;
#else
constexpr int MANTISSA_BITS = 7, EXPONENT_BIAS = 127;
#endif

DEVICE constexpr u32 both_halves(u32 bits) { return bits * 0x10001; }
DEVICE constexpr u32 two_to_the(int power) { return both_halves((EXPONENT_BIAS + power) << MANTISSA_BITS); }
constexpr u32 ONES = two_to_the(0), MINUS_ZEROS = both_halves(0x8000);

DEVICE u32 multiply_pairs(u32 a, u32 b) { return multiply_add_pairs(a, b, MINUS_ZEROS); }
