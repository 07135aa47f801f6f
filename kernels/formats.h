// Number formats, shared by the CUDA and CPU kernels. Half-precision values travel as their bits, so that
// the source needs no other header.

typedef long long index_t;
struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };

__device__ inline float load(float value) { return value; }
__device__ inline float load(unsigned char code) { return (float)code; }
__device__ inline float load(bfloat16 value) { return __uint_as_float((unsigned)value.bits << 16); }
__device__ inline float load(float16 value) {
    // Moving the bits into place leaves the exponent 112 too low, for subnormals too.
    unsigned magnitude = (unsigned)(value.bits & 0x7fff) << 13, sign = (unsigned)(value.bits & 0x8000) << 16;
    if (magnitude >= 0x0f800000u) return __uint_as_float(sign | magnitude | 0x7f800000u);
    return __uint_as_float(sign | magnitude) * 5.192296858534828e33f;
}

__device__ inline void store(float* place, float value) { *place = value; }
__device__ inline void store(bfloat16* place, float value) {  // round to nearest, ties to even
    unsigned bits = __float_as_uint(value);
    place->bits = value != value ? 0x7fc0 : (unsigned short)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}
