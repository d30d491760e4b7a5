#include "values/casts.h"

#include <float.h>
#include <math.h>
#include <stdint.h>

static bool narrow(float *restrict to, const double *restrict from, size_t count) {
    /* Groups of four are what compilers vectorize at -O2. */
    size_t whole = count & ~(size_t)3;
    int32_t is_large = 0;
    for (size_t i = 0; i < whole; i++) {
        to[i] = (float)from[i];
        is_large |= fabsf(to[i]) >= FLT_MAX;
    }
    for (size_t i = is_large ? 0 : whole; i < count; i++) {
        if (fabs(from[i]) > FLT_MAX && fabs(from[i]) <= DBL_MAX) return false;
        to[i] = (float)from[i];
    }
    return true;
}

static int64_t integer_at(const void *from, Dtype dtype, size_t i) {
    if (dtype.kind == 'b') return ((const uint8_t *)from)[i] != 0;
    bool is_signed = dtype.kind == 'i';
    switch (dtype.size) {
    case 1: return is_signed ? ((const int8_t *)from)[i] : ((const uint8_t *)from)[i];
    case 2: return is_signed ? ((const int16_t *)from)[i] : ((const uint16_t *)from)[i];
    case 4: return is_signed ? (int64_t)((const int32_t *)from)[i] : ((const uint32_t *)from)[i];
    default: return ((const int64_t *)from)[i];
    }
}

static void put_integer(void *to, Dtype dtype, size_t i, int64_t value) {
    switch (dtype.kind == 'f' ? -(int)dtype.size : (int)dtype.size) {
    case -4: ((float *)to)[i] = (float)value; break;
    case -8: ((double *)to)[i] = (double)value; break;
    case 1: ((uint8_t *)to)[i] = (uint8_t)value; break;
    case 2: ((uint16_t *)to)[i] = (uint16_t)value; break;
    case 4: ((uint32_t *)to)[i] = (uint32_t)value; break;
    default: ((int64_t *)to)[i] = value;
    }
}

static bool cast_integers(void *to, Dtype target, const void *from, Dtype source, size_t count) {
    int bits = target.kind == 'f' ? (target.size == 4 ? FLT_MANT_DIG : DBL_MANT_DIG)
                                  : 8 * (int)target.size - (target.kind == 'i');
    int64_t most = bits < 63 ? ((int64_t)1 << bits) - 1 : INT64_MAX;
    /* An unsigned value with its top bit set reads as negative. */
    int64_t least = target.kind == 'u' || source.kind == 'u' ? 0 : -most;
    for (size_t i = 0; i < count; i++) {
        int64_t value = integer_at(from, source, i);
        if (value < least || value > most) return false;
        put_integer(to, target, i, value);
    }
    return true;
}

bool cast_values(void *to, Dtype target, const void *from, Dtype source, size_t count) {
    bool is_real = target.kind == 'f' && (target.size == 4 || target.size == 8);
    if (source.kind == 'b' || source.kind == 'i' || source.kind == 'u')
        return (is_real || target.kind == 'i' || target.kind == 'u') &&
               cast_integers(to, target, from, source, count);
    if (source.kind != 'f' || !is_real) return false;
    if (source.size == 8 && target.size == 4) return narrow(to, from, count);
    if (source.size != 4 || target.size != 8) return false;
    for (size_t i = 0; i < count; i++)
        ((double *)to)[i] = ((const float *)from)[i];
    return true;
}
