"""The C loop around a pass's statements, in the vector extensions of GCC and Clang."""

from string import Template

CHUNK = 1 << 15
"""A thread's unit of work, in weights. Sums go chunk by chunk, whatever the number of threads."""

LOOP = Template(r"""
#define SINGLE $single
#define SUMS $sums
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define INLINE static inline __attribute__((always_inline))
#define VECTOR_OF(type) __typeof__(type) __attribute__((vector_size(LANES * sizeof(type))))

typedef $real real;
typedef __INT64_TYPE__ count;
typedef __UINT64_TYPE__ address;
typedef __UINT16_TYPE__ bfloat16;
enum { CHUNK = $chunk, LANES = BYTES / sizeof(real), LINE = 64 / sizeof(real) };
enum { STREAMS = SUMS ? 2 : 1 };
typedef VECTOR_OF(real) vector;
typedef VECTOR_OF(__UINT32_TYPE__) words;
typedef __typeof__((vector){0} < (vector){0}) mask;

INLINE vector all(real value) { return value - (vector){0}; }

INLINE vector choose(mask condition, vector yes, vector no) {
    return (vector)((condition & (mask)yes) | (~condition & (mask)no));
}

INLINE vector root(vector x) {
#if SINGLE && BYTES == 64 && !defined(__clang__)
    return __builtin_ia32_sqrtps512_mask(x, x, -1, 4);
#elif SINGLE && BYTES == 32 && !defined(__clang__)
    return __builtin_ia32_sqrtps256(x);
#else
    for (int k = 0; k < LANES; k++) x[k] = SINGLE ? __builtin_sqrtf(x[k]) : __builtin_sqrt(x[k]);
    return x;
#endif
}

/* Roots and quotients share one slow unit, which would hold up a pass that only reads. That pass
   refines an estimate of 1 / b instead, which is good to two units in the last place. */
INLINE vector divide(vector a, vector b) {
#if SINGLE && SUMS && BYTES >= 32
#if BYTES == 64
    vector estimate = __builtin_ia32_rcp14ps512_mask(b, b, -1);
#else
    vector estimate = __builtin_ia32_rcpps256(b);
#endif
    return a * (estimate * (2 - b * estimate));
#else
    return a / b;
#endif
}

/* These act on the `n` <= LANES entries from `i` on. */
#define LOAD(array, type) ({ \
    typedef VECTOR_OF(*array) stored; \
    stored entries = {0}; \
    __builtin_memcpy(&entries, array + i, n * sizeof(*array)); \
    __builtin_convertvector(entries, type); })
#define STORE(array, value) ({ \
    typedef VECTOR_OF(*array) stored; \
    stored entries = __builtin_convertvector(value, stored); \
    __builtin_memcpy(array + i, &entries, n * sizeof(*array)); })
#define LOAD_PLAIN(array) LOAD(array, vector)
#define STORE_PLAIN STORE
#define LOAD_BFLOAT16(array) (vector)(LOAD(array, words) << 16)
#define STORE_BFLOAT16(array, x) STORE(array, \
    (words)choose(x == x, (vector)((words)x + 0x7FFF + ((words)x >> 16 & 1)), x) >> 16)
#define ADD_TO_SUM(s, term) ({ \
    vector kept = term; \
    for (int k = n; k < LANES; k++) kept[k] = 0; \
    total[s] += kept; })

#define STATEMENTS(from, entries) { const count i = from, n = entries; $statements }

/* The table is stored by columns, and a row has a length and the address of each array. An array
   is read as STREAMS equal runs side by side, which keeps more reads in flight, and then a short
   rest. A chunk has a piece of every run. */
INLINE void do_chunk(const address *row, count rows, count chunk, const double *c, double *sums) {
    $pointers
    $coefficients
    const count size = row[0], run = size / (STREAMS * LINE) * LINE, piece = CHUNK / STREAMS;
    const int last = chunk == size / CHUNK;
    vector total[SUMS + 1] = {0};
    for (count j = chunk * piece; j < (last ? run : (chunk + 1) * piece); j += LINE) {
        #pragma GCC unroll 4
        for (int stream = 0; stream < STREAMS; stream++) {
            const count line = j + stream * run, ahead = line + 6 * LINE;
            $prefetches
            #pragma GCC unroll 4
            for (int k = 0; k < LINE; k += LANES) STATEMENTS(line + k, LANES)
        }
    }
    if (last) {
        count j = STREAMS * run;
        for (; j + LANES <= size; j += LANES) STATEMENTS(j, LANES)
        if (j < size) STATEMENTS(j, size - j)
    }
    for (int s = 0; s < SUMS; s++)
        for (int k = 0; k < LANES; k++) sums[s] += total[s][k];
}

void run(count rows, count weights, count threads, const address *table, const double *c,
         double *sums) {
    const count share = weights / threads + 1;
    #pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
    for (count thread = 0; thread < threads; thread++) {
        count passed = 0, slot = 1;
        for (count turn = 0; turn < rows; turn++) {
            /* Writing starts where summing has ended, which may still be in the cache. */
            const address *row = table + (SUMS ? turn : rows - 1 - turn);
            const count size = *row, before = SUMS ? passed : weights - passed - size;
            for (count chunk = 0; chunk <= size / CHUNK; chunk++, slot++)
                if ((before + chunk * CHUNK) / share == thread)
                    do_chunk(row, rows, chunk, c, sums + slot * SUMS);
            passed += size;
        }
    }
    for (count slot = 1; slot <= weights / CHUNK + rows; slot++)
        for (int s = 0; s < SUMS; s++) sums[s] += sums[slot * SUMS + s];
}
""")
