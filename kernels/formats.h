// Number formats, shared by the CUDA and CPU kernels. Half-precision values travel as their bits, so that
// the source needs no other header.

#define UNSURE 0.5f  // as in twins.py

typedef long long index_t;
struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };

__device__ inline float load(float value) { return value; }
__device__ inline float load(unsigned char code) { return (float)code; }
__device__ inline float load(bfloat16 value) { return __uint_as_float((unsigned)value.bits << 16); }
__device__ inline float load(float16 value) {
    // No float32 subnormal may arise on the way, since CuPy compiles with those flushed to zero.
    const unsigned size = value.bits & 0x7fff, sign = (unsigned)(value.bits & 0x8000) << 16;
    const unsigned normal = (size << 13) + (size >= 0x7c00 ? 0x70000000u : 0x38000000u);
    const unsigned subnormal = __float_as_uint((float)(int)size * 5.9604644775390625e-8f);
    return __uint_as_float(sign | (size < 0x400 ? subnormal : normal));
}

__device__ inline void store(float* place, float value) { *place = value; }
__device__ inline void store(bfloat16* place, float value) {  // round to nearest, ties to even
    unsigned bits = __float_as_uint(value);
    place->bits = value != value ? 0x7fc0 : (unsigned short)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}
