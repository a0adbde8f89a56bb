/* Written by outjax. The header beside this file is its manual. */
/* outjax: {"format_version": 2, "functions": {"serving_default": {"inputs": [{"name": "x", "shape": [64, 3], "dtype": "int8", "kind": "array", "scale": 0.01725735515356064, "zero_point": 11}], "outputs": [{"name": "output", "shape": [64, 2], "dtype": "int8", "kind": "array", "scale": 0.026183651760220528, "zero_point": -5}], "input_tree": {"tuple": [0]}, "output_tree": 0, "constraints": [], "gradient": null, "state": [], "state_is_internal": false}}, "entries": {"serving_default": {"name": "codes", "sizes": [], "shapes": [[64, 2]]}}, "failures": [], "kernels": {"Map": 1, "Reduce": 1}, "weights": {"weight0": 24}} */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(_M_FP_FAST) || \
    (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "Build without -ffast-math: this code relies on NaN, infinities and the order of its sums."
#endif

/* Products are fused with sums where the source says so, and nowhere else. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off", "no-tree-vectorize", "no-tree-loop-distribute-patterns")
#endif

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if FLT_EVAL_METHOD == 2
#error "Build with -msse2 -mfpmath=sse: this code relies on floats being rounded at each step."
#endif

#if defined(__GNUC__)
#define OUTJAX_MAY_ALIAS __attribute__((may_alias))
#define OUTJAX_ALIGNED __attribute__((aligned(8)))
#define OUTJAX_APART __attribute__((noinline))
#define OUTJAX_UNUSED __attribute__((unused))
#define OUTJAX_PREFETCH(p, bytes) \
    __builtin_prefetch((const void *)((uintptr_t)(p) + (uintptr_t)(bytes)), 0, 2)
#else
#define OUTJAX_MAY_ALIAS
#define OUTJAX_ALIGNED
#define OUTJAX_APART
#define OUTJAX_UNUSED
#define OUTJAX_PREFETCH(p, bytes) ((void)(bytes))
#endif

#ifdef __cplusplus
extern "C" {
#endif

static const float outjax_weight0[6] OUTJAX_ALIGNED OUTJAX_UNUSED = {
    0.0f, 0.25f, 0.5f, 0.75f, 1.0f, 1.25f
};
typedef int8_t OUTJAX_MAY_ALIAS i8_at;
typedef float OUTJAX_MAY_ALIAS f32_at;
#if defined(__GNUC__) && (defined(__FMA__) || defined(__ARM_FEATURE_FMA))
#define fma_f32(a, b, c) __builtin_fmaf(a, b, c)
#else
#define fma_f32(a, b, c) ((a) * (b) + (c))
#endif
#define rint_f32(a) rintf(a)
#define larger_f32(a, b) ((a) > (b) ? (a) : (b))
#define smaller_f32(a, b) ((a) < (b) ? (a) : (b))

static void outjax0_main(const void *in0, void *out0, char *scratch)
{
    for (int32_t i0 = 0; i0 < 192; i0++) {
        const int32_t v1 = *((const i8_at *)in0 + i0);
        const float v2 = (float)v1;
        const float v3 = v2 - 11.0f;
        const float v4 = v3 * 0.017257355f;
        *((f32_at *)(scratch + 0) + i0) = v4;
    }
    for (int32_t i5 = 0; i5 < 64; i5++) {
        const int32_t v6 = i5 * 3;
        const int32_t v7 = i5 * 2;
        for (int32_t i8 = 0; i8 < 2; i8++) {
            float v9 = 0.0f;
            for (int32_t i10 = 0; i10 < 3; i10++) {
                const int32_t v11 = v6 + i10;
                const float v12 = *((f32_at *)(scratch + 0) + v11);
                const int32_t v13 = i10 * 2;
                const int32_t v14 = i8 + v13;
                const float v15 = *((const f32_at *)outjax_weight0 + v14);
                const float v16 = fma_f32(v12, v15, v9);
                v9 = v16;
            }
            const float v17 = v9 * 38.19177f;
            const float v18 = rint_f32(v17);
            const float v19 = v18 + (-5.0f);
            const int v20 = v19 == v19;
            const float v21 = v20 ? v19 : 0.0f;
            const float v22 = larger_f32((-128.0f), v21);
            const float v23 = smaller_f32(127.99999f, v22);
            const int v24 = (-2.1474836e+09f) <= v23;
            const int v25 = v23 < 2.1474836e+09f;
            const int v26 = v24 & v25;
            const float v27 = v26 ? v23 : 0.0f;
            const int32_t v28 = (int32_t)v27;
            const int32_t v29 = (int32_t)((uint32_t)v28 << (uint32_t)24);
            const int32_t v30 = v29 >> 24;
            const int32_t v31 = v7 + i8;
            *((i8_at *)out0 + v31) = (int8_t)v30;
        }
    }
}

static int outjax0_run(const void *in0, void *out0, char *scratch)
{
    outjax0_main(in0, out0, scratch);
    return 0;
}

size_t codes_scratch_bytes(void)
{
    return (size_t)((int64_t)768);
}

int codes(const int8_t *a0, int8_t *a1, void *scratch)
{
    return outjax0_run(a0, a1, (char *)scratch);
}

#ifdef __cplusplus
}
#endif
